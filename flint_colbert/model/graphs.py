"""Small batches on CUDA, where launching a backbone's kernels one by one takes far longer than running them."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from flint_colbert.model.tokens import Tokens

_recording = threading.Lock()  # torch records one graph at a time in a process


class Graphs:
    """Records `run` once for each shape of batch, and replays it. Threads can share one."""

    def __init__(self, run: Callable[[Tokens], Tensor], device: torch.device) -> None:
        self._run, self._device, self._lock = run, device, threading.Lock()
        self._recorded: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tokens, Tensor]] = {}
        self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def __call__(self, tokens: Tokens) -> Tensor:
        # Outside inference mode, so that a caller in either mode can write to the recorded inputs.
        with self._lock, torch.cuda.device(self._device), torch.inference_mode(False), torch.no_grad():
            if tokens.ids.shape not in self._recorded:
                self._recorded[tokens.ids.shape] = self._record(tokens)
            graph, inputs, states = self._recorded[tokens.ids.shape]
            inputs.ids.copy_(tokens.ids)
            inputs.attended.copy_(tokens.attended)
            graph.replay()
            states = states.clone()
            torch.cuda.current_stream().synchronize()  # the graphs share memory, and the next caller has its own stream
            return states

    def _record(self, tokens: Tokens) -> tuple[torch.cuda.CUDAGraph, Tokens, Tensor]:
        graph, inputs = torch.cuda.CUDAGraph(), Tokens(*(tensor.clone() for tensor in tokens))
        self._stream.wait_stream(torch.cuda.current_stream())
        with _recording, torch.cuda.stream(self._stream):
            self._run(inputs)  # libraries set themselves up on a first call, which cannot be recorded
            self._stream.synchronize()
            # `torch.cuda.graph` would also empty the allocator's cache, which is the whole program's.
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                return graph, inputs, self._run(inputs)
            finally:
                graph.capture_end()
