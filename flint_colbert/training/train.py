"""A whole training run: start or resume, report, keep a checkpoint, and save the result."""

import shutil
from collections import deque
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import ujson
from accelerate import PartialState

from flint_colbert.data.examples import Examples, open_examples
from flint_colbert.errors import FlintError, require_format
from flint_colbert.folders import StrPath, Workspace, absolute, is_occupied, new_folder, require_free
from flint_colbert.model.checkpoint import write_checkpoint
from flint_colbert.model.layouts import read_layout
from flint_colbert.progress import note, progress
from flint_colbert.training.collapse import require_spread
from flint_colbert.training.recipe import Recipe
from flint_colbert.training.start import starting_network
from flint_colbert.training.trainer import Figures, Trainer

_FORMAT = 1
_RECORD = "training.json"
_OPTIMIZER = "optimizer.pt"
# Changing these changes no weight, so a resumed run may.
_FREE_SETTINGS = ("validate_every", "save_every", "recompute")


def train(data: StrPath | Examples, out: StrPath, recipe: Recipe) -> dict[str, Any]:
    """Train, save a checkpoint at `out`, and return the run's record. Called again after a kill, it resumes."""
    require_free(out)
    partial = Path(f"{absolute(out)}.partial")
    examples = data if isinstance(data, Examples) else open_examples(data)
    if recipe.ways > 1 and not recipe.in_batch and len(examples.get(0).passages) == 1:
        raise FlintError(f"{examples.get(0).where} has no negative; mine some, or set in_batch=true")
    processes = PartialState(cpu=not torch.cuda.is_available())
    record: dict[str, Any] = {"format": _FORMAT, "recipe": asdict(recipe), "data": examples.digest, "validation": []}
    if processes.is_main_process:
        Workspace(partial).recover()
    processes.wait_for_everyone()
    resumed = is_occupied(partial)
    if resumed:
        record = _matching_record(partial, record)
    trainer = Trainer(starting_network(recipe, processes.device), examples, recipe)
    if resumed:
        _restore(trainer, partial, record)
    _run(trainer, partial, record)
    require_spread(record["validation"][-1]["cosine"], f"it stays in {partial} and is not saved as {out}")
    if processes.is_main_process:
        with new_folder(out) as folder:
            _write(trainer, folder, record)
        shutil.rmtree(partial)
    processes.wait_for_everyone()
    return record


def _run(trainer: Trainer, partial: Path, record: dict[str, Any]) -> None:
    recipe, leads = trainer.recipe, trainer.accelerator.is_main_process
    recent: deque[Figures] = deque(maxlen=50)
    with progress("Training", trainer.steps - trainer.step, shown=leads) as advance:
        for figures in trainer.run():
            advance(1)
            recent.append(figures)
            step, last = trainer.step, trainer.step == trainer.steps
            if step % recipe.validate_every == 0 or last:
                held_out, loss = trainer.validate(), fmean(figures["loss"] for figures in recent)
                record["validation"].append({"step": step, "training_loss": loss, **held_out})
                if leads:
                    note(
                        f"step {step}/{trainer.steps}: loss {loss:.3f}; held out: loss {held_out['loss']:.3f}, "
                        f"MRR {held_out['mrr']:.3f}, mean cosine within a document {held_out['cosine']:.3f}"
                    )
            if (step % recipe.save_every == 0 or last) and leads:
                _keep(trainer, partial, record)


def _keep(trainer: Trainer, partial: Path, record: dict[str, Any]) -> None:
    if not all(torch.isfinite(weight).all() for weight in trainer.network.parameters()):
        raise FlintError(f"a weight is not finite at step {trainer.step}; lower the learning rate")
    scaler = trainer.accelerator.scaler
    state = {"optimizer": trainer.optimizer.state_dict(), "scaler": scaler and scaler.state_dict()}
    with new_folder(partial, overwrite=True) as folder:
        _write(trainer, folder, record)
        torch.save(state, folder / _OPTIMIZER)


def _write(trainer: Trainer, folder: Path, record: dict[str, Any]) -> None:
    record["step"] = trainer.step
    write_checkpoint(trainer.network, folder)
    (folder / _RECORD).write_text(ujson.dumps(record, indent=2) + "\n")


def _matching_record(partial: Path, wanted: dict[str, Any]) -> dict[str, Any]:
    if not (partial / _RECORD).exists():
        raise FlintError(f"{partial} is in the way, and is not an interrupted run")
    record: dict[str, Any] = ujson.loads((partial / _RECORD).read_text())
    require_format(f"the run in {partial}", record.get("format"), _FORMAT)
    remedy = "give what it began with to resume, or choose another output path"
    if record["data"] != wanted["data"]:
        raise FlintError(f"the run in {partial} began with different data; {remedy}")
    for name, value in wanted["recipe"].items():
        if name not in _FREE_SETTINGS and record["recipe"].get(name, value) != value:
            raise FlintError(f"the run in {partial} began with {name}={record['recipe'][name]}; {remedy}")
    return record


def _restore(trainer: Trainer, partial: Path, record: dict[str, Any]) -> None:
    trainer.network.load_state_dict(read_layout(partial).weights)
    state = torch.load(partial / _OPTIMIZER, "cpu", weights_only=True)
    trainer.optimizer.load_state_dict(state["optimizer"])
    if trainer.accelerator.scaler is not None and state["scaler"]:
        trainer.accelerator.scaler.load_state_dict(state["scaler"])
    trainer.step = record["step"]
    if trainer.accelerator.is_main_process:
        note(f"Resuming from step {trainer.step} of {trainer.steps}")
