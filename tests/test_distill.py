import json
import math

import pytest
import tiny
import torch
from test_kernels import unit

import flint_colbert as flint
from flint_colbert import FlintError
from flint_colbert.model.maxsim import maxsim, ragged_maxsim, stack
from flint_colbert.training import distill as distillation
from flint_colbert.training import teaching
from flint_colbert.training.lessons import Lessons, Text
from flint_colbert.training.made_up import make_up_queries
from flint_colbert.training.reading import Reader
from flint_colbert.training.sparse_maxsim import sparse_maxsim
from flint_colbert.training.students import LatentStudent, MixerStudent


def lesson_text(label, vectors, terms):
    return Text(torch.tensor(label), vectors, [str(int(term)) for term in terms], len(terms))


def test_sparse_maxsim_has_the_scores_and_gradients_of_maxsim():
    torch.manual_seed(0)
    queries = [unit(length, 16).requires_grad_() for length in (7, 1, 40, 7, 3)]
    documents, weights = unit(19, 4, 16).requires_grad_(), torch.randn(5, 19)

    def with_gradients(scores):
        return scores, *torch.autograd.grad(scores, [*queries, documents], weights)

    dense = with_gradients(maxsim(stack(queries, "query"), documents))
    torch.testing.assert_close(with_gradients(sparse_maxsim(stack(queries, "query"), documents)), dense)
    torch.testing.assert_close(with_gradients(ragged_maxsim(queries, documents, sparse_maxsim)), dense)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sparse_maxsim_finds_the_best_of_products_of_either_sign_in_every_tile(dtype):
    torch.manual_seed(0)
    queries, documents = (torch.randint(-4, 5, shape) / 4 for shape in [(150, 2, 4), (37, 3, 4)])  # exact in both
    assert torch.equal(sparse_maxsim(queries, documents, dtype), maxsim(queries, documents))


@pytest.mark.parametrize("backbone", ["colbert", "modern"])
@pytest.mark.parametrize(("kind", "vectors"), [(LatentStudent, 16), (LatentStudent, 64), (MixerStudent, 32)])
def test_the_saved_pooler_computes_what_its_student_did(request, backbone, kind, vectors, tmp_path):
    teacher, texts = flint.Encoder.from_pretrained(request.getfixturevalue(backbone), vectors="all"), tiny.texts(12)
    reader = Reader(teacher, unpooled_queries=kind is MixerStudent)
    sample = reader.sample({"query": texts, "document": texts})
    student = kind(teacher.network, vectors, sample).requires_grad_(False)
    for weight in student.parameters():
        weight += 0.01 * torch.randn_like(weight)
    flint.Encoder(student.export(teacher.network)).save_pretrained(tmp_path / "model")
    saved = flint.Encoder.from_pretrained(tmp_path / "model")
    documents, _ = reader.documents(texts, student, [unit(3, tiny.DIM)])
    for side, read in {"query": reader.queries(texts, student), "document": documents}.items():
        for text, found in zip(read, saved.encode(texts, side), strict=True):
            expected = student.pooling(side)(text.features[None].float(), torch.ones(1, len(text.features), dtype=bool))
            torch.testing.assert_close(found, expected[0], atol=5e-3, rtol=0)


@pytest.mark.parametrize("pooler", ["latent", "constbert"])
def test_the_command_learns_in_time_and_saves_a_model_that_ranks(cli, colbert, beir, pooler, monkeypatch, threads):
    threads(2)
    losses, divergence = [], teaching.divergence
    monkeypatch.setattr(teaching, "divergence", lambda *given: losses.append(divergence(*given)) or losses[-1])
    monkeypatch.setattr(teaching, "_STEPS_A_QUERY", 0.08)
    command = ["--collection", beir, "--queries", beir, "--pooler", pooler, "--vectors", 16, "--json"]
    hurried, whole = (json.loads(cli("distill", colbert, m, *command, "--minutes", m)) for m in (1e-9, 5))
    assert hurried["steps"] == 2 and whole["steps"] == len(losses) - 2  # each worker takes one step
    assert sum(losses[-10:]) < 0.9 * sum(losses[:10])
    assert whole["top10_overlap"] > 2 * 10 / 120  # twice what chance gives
    assert json.loads(cli("info", 5, "--json"))["pooler"] == pooler
    assert json.loads(cli("evaluate", beir, "--checkpoint", 5, "--json"))["nDCG@10"] > 0.5


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_a_seed_gives_one_model_however_the_workers_interleave(colbert, tmp_path, threads):
    threads(3)
    saved = []
    for name, seed in {"first": 0, "again": 0, "other": 1}.items():
        distillation.distill(colbert, tmp_path / name, tiny.texts(8), vectors=16, seed=seed)
        saved.append(flint.Encoder.from_pretrained(tmp_path / name).network.linear.weight)
    assert torch.equal(saved[0], saved[1]) and not torch.equal(saved[0], saved[2])
    assert torch.get_num_threads() == 3


def test_a_run_goes_over_its_first_lessons_again_in_turn(colbert, tmp_path, monkeypatch, threads):
    threads(1)
    taught, divergence = [], teaching.divergence
    monkeypatch.setattr(teaching, "divergence", lambda *given: taught.append(given[1]) or divergence(*given))
    distillation.distill(colbert, tmp_path / "model", tiny.texts(8), vectors=16)
    fresh = math.ceil(0.4 * len(taught))
    assert fresh > 1 and not any(torch.equal(taught[0], scores) for scores in taught[1:fresh])
    assert all(map(torch.equal, taught, taught[fresh:]))


def test_only_a_short_made_up_query_is_kept_from_the_document_it_was_cut_from():
    torch.manual_seed(0)
    documents = [lesson_text(n, unit(20, 16), torch.arange(20) + 20 * n) for n in range(8)]
    cuts = enumerate(zip(documents, [5] * 6 + [15] * 2, strict=True))
    queries = [lesson_text(n, text.vectors[:cut], text.terms[:cut]) for n, (text, cut) in cuts]
    drawn, _, scores, counted = Lessons(queries, [n not in (4, 5) for n in range(8)], documents).draw()
    sources = [int(query.features) for query in drawn]
    assert scores.argmax(dim=1).tolist() == sources
    assert (~counted).nonzero().tolist() == [[row, source] for row, source in enumerate(sources) if source < 4]


def test_a_users_few_queries_are_drawn_more_often_than_made_up_ones():
    torch.manual_seed(0)
    documents = [lesson_text(0, unit(8, 16), torch.randint(99, (8,))) for _ in range(40)]
    queries = [lesson_text(n, unit(5, 16), torch.randint(99, (5,))) for n in range(1000)]
    lessons = Lessons(queries, [n >= 50 for n in range(1000)], documents)
    assert sum(int(query.features) < 50 for _ in range(5) for query in lessons.draw()[0]) > 2 * 0.05 * 5 * 128


def test_the_teacher_favours_a_document_that_is_like_its_best_one():
    torch.manual_seed(0)
    vectors, pieces = unit(12, 8, 64), torch.arange(96).view(12, 8)
    vectors[1, 4:], pieces[1, 4:] = vectors[0, 4:], pieces[0, 4:]  # but none of the half that the query has
    documents = [lesson_text(n, vectors[n], pieces[n]) for n in range(12)]
    query = lesson_text(0, vectors[0, :4], pieces[0, :4])
    _, drawn, scores, _ = Lessons([query], [False], documents).draw()
    (first, second, third), places = scores[0].topk(3)
    assert [int(drawn[n].features) for n in places[:2]] == [0, 1]
    assert second - third > 0.25 * (first - second)


def test_feedback_fades_as_a_query_grows():
    def lead_of_the_like_document(length):
        torch.manual_seed(0)
        vectors, pieces = unit(12, 60, 256), torch.arange(720).view(12, 60)
        pieces[1, 30:] = pieces[0, 30:]  # alike in words that the query lacks, which only feedback can tell
        documents = [lesson_text(n, vectors[n], pieces[n]) for n in range(12)]
        scores = Lessons([lesson_text(0, vectors[0, :4], pieces[0, :length])], [False], documents).draw()[2]
        return scores[0, 1] - scores[0, 2:].mean()

    assert lead_of_the_like_document(5) > 1 > 0.3 > lead_of_the_like_document(30)


def test_the_teacher_matches_only_the_words_that_a_student_sees(colbert):
    teacher = flint.Encoder.from_pretrained(colbert, vectors="all")
    texts = ["Bas, BAP!", "?", " ".join(["dor"] * 600 + ["bap"])]
    reader = Reader(teacher, unpooled_queries=True)
    student = MixerStudent(teacher.network, 16, reader.sample(dict.fromkeys(["query", "document"], tiny.texts(12))))
    documents, _ = reader.documents(texts, student, [unit(3, tiny.DIM)])
    queries = reader.queries(texts[:2], student)
    assert [set(text.terms) for text in documents] == [{"bas", "bap"}, set(), {"dor"}]
    assert [text.terms for text in queries] == [["bas", "bap"], []]
    for some in (documents, [documents[1]] * 2):  # a text may have no word, and so may all
        assert Lessons(queries, [True] * 2, some).draw()[2].isfinite().all()


def test_a_step_shows_the_latents_a_new_part_of_a_document_and_the_mixer_all_of_it(colbert):
    teacher = flint.Encoder.from_pretrained(colbert, vectors="all")
    sample = Reader(teacher, unpooled_queries=False).sample(dict.fromkeys(["query", "document"], tiny.texts(12)))
    latent, mixer = (kind(teacher.network, 16, sample) for kind in (LatentStudent, MixerStudent))
    first, second = (set(latent.glimpse(100).tolist()) for _ in range(2))
    assert len(first) == len(second) == 60 and first != second
    assert latent.glimpse(1).tolist() == [0] and torch.equal(mixer.glimpse(100), torch.arange(100))


def test_short_made_up_queries_name_what_a_text_is_about():
    texts = [f"We tested topic{n} in a trial. The topic{n} group did well, as did aside{n}." for n in range(200)]
    words = [word for query in make_up_queries(texts, 300) if len(query.split()) < 5 for word in query.split()]
    topics, asides = (sum(word.startswith(kind) for word in words) for kind in ("topic", "aside"))
    assert topics + asides == len(words) and topics > 2 * asides > 0


def test_nothing_is_saved_from_too_little_or_after_a_collapse(colbert, tmp_path):
    with pytest.raises(FlintError, match="too small"):
        distillation.distill(colbert, tmp_path / "model", ["bap dor"])
    teacher = flint.Encoder.from_pretrained(colbert, vectors="all")
    teacher.network.backbone.encoder.layer[-1].output.LayerNorm.bias.data += 100
    with pytest.raises(FlintError, match="collapsed"):
        distillation.distill(teacher, tmp_path / "model", tiny.texts(8), pooler="constbert")
    assert not list(tmp_path.iterdir())
