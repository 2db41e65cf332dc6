"""What a language model learns of a text, a pair or a chat, and what `predict` then shows it."""

import csv
import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from commands import result
from data_support import CPU
from hf_support import CLASSES, LORA, PAIRS, TEMPLATE, VOCABULARY, records, text_job, tiny_model, write_lines
from in_memory import federate
from sitefold.cli import models as commands
from sitefold.cli.arguments import build_parser
from sitefold.config.schema import Data, Model, Settings
from sitefold.data import in_run
from sitefold.data.base import Request
from sitefold.data.source import open_source
from sitefold.data.text.documents import Document
from sitefold.data.text.loading import TextSamples
from sitefold.data.text.tokens import Tokenizer, tokenizer_of_run
from sitefold.errors import InputError
from sitefold.inference.saved_model import TrainedModel
from sitefold.metrics.score import overall
from sitefold.runs.migrate import rules_since

pytestmark = pytest.mark.xdist_group("hf")


def chat(*contents):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(contents)]


CHAT = [{"role": "system", "content": "be brief"}, *chat("yes", "yes", "and?", "no")]
TOOLS = [{"type": "function", "function": {"name": "lab"}}]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "lab", "arguments": {"of": "K"}}}]}
CALLING = [*chat("K?"), CALL, {"role": "tool", "content": "4.1"}, {"role": "assistant", "content": "fine"}]
THINKS_LAST = TEMPLATE.replace("}}:", "}}:{% if loop.last and turn.role == 'assistant' %}hm {% endif %}")
REMINDS_LAST = TEMPLATE.replace("}}:", "}}:{% if loop.last and turn.role == 'user' %}Be kind.{% endif %}")
FORGETS_THOUGHTS = TEMPLATE.replace("turn.content", "turn.content if loop.last else turn.content.split('|')[-1]")
WITH_TOOLS = "{{ tools | map(attribute='function.name') | join if tools }}{{ tone }}" + TEMPLATE.replace(
    "</s>",
    "{% for call in turn.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}</s>",
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("base"), "llama")


@pytest.fixture(scope="module")
def tokenizer(base):
    return Tokenizer(str(base), None)


def windows_of(tokenizer, document, template=TEMPLATE, max_length=None):
    tokenizer.inner.chat_template, tokenizer.max_length = template, max_length
    return next(tokenizer.encode([document], True, lambda row: "line 1"))


def learned(windows):
    return [token for ids, counts, _ in windows for token, one in zip(ids, counts, strict=True) if one]


def predicted(run, file, *words):
    out = file.with_name("out.csv")
    commands.predict(build_parser().parse_args(list(map(str, ["predict", run, file, "--out", out, *words]))))
    return list(csv.DictReader(out.open(newline="", encoding="utf-8-sig")))


@pytest.mark.parametrize(
    ("template", "turns", "arguments", "answers"),
    [
        (TEMPLATE, CHAT, {}, "yes</s>no</s>"),
        (TEMPLATE.replace(":", ": "), CHAT, {}, "yes</s>no</s>"),
        (THINKS_LAST, CHAT, {}, "yes</s>hm no</s>"),
        (REMINDS_LAST, CHAT, {}, "yes</s>no</s>"),
        (TEMPLATE + "{{ eos_token if not add_generation_prompt }}", CHAT, {}, "yes</s>no</s></s>"),
        (WITH_TOOLS, CALLING, {"tools": TOOLS, "tone": "dry"}, 'lab{"of": "K"}</s>fine</s>'),
    ],
)
def test_a_chat_is_tokenised_whole_and_its_answers_are_learned(tokenizer, template, turns, arguments, answers):
    (tokens,) = windows_of(tokenizer, Document("", None, turns, arguments), template)
    assert tokens.ids == tokenizer.inner.apply_chat_template(turns, **arguments)["input_ids"]
    assert tokenizer.inner.decode(learned([tokens])) == answers
    opening = tokenizer.opening(Document("", None, turns[:-1], arguments), "")
    assert tokens.ids[: len(opening)] == opening
    assert tokens.learned[len(opening) - 1 :] == [False] + [True] * (len(tokens.ids) - len(opening))


def test_thoughts_that_a_template_forgets_are_learned_where_it_still_writes_them(tokenizer):
    windows = windows_of(tokenizer, Document("", chat=chat("a", "hm|b", "c", "ah|d")), FORGETS_THOUGHTS)
    assert tokenizer.inner.decode(learned(windows)) == "hm|b</s>ah|d</s>"
    assert "assistant:b</s>" in tokenizer.inner.decode(windows[1].ids)


def test_a_template_with_no_closing_token_gets_the_end_token(tokenizer):
    windows = windows_of(tokenizer, Document("", chat=CHAT), TEMPLATE.replace("</s>", "."))
    assert tokenizer.inner.decode(learned(windows)) == "yes.no.</s>"


@pytest.mark.parametrize(
    ("template", "turns", "arguments", "words"),
    [
        (TEMPLATE.replace("messages", "messages if turn.role != 'system'"), CHAT, {}, "turn 1, of the role 'system'"),
        (TEMPLATE, CHAT, {"tools": TOOLS}, "drops its 'tools'"),
        (TEMPLATE, CALLING, {}, "tool call's name in turn 2"),
        (TEMPLATE, [*chat("a"), CALL | {"tool_calls": "lab"}], {}, "list of objects"),
        (TEMPLATE, [*chat("a"), CHAT[2] | {"reasoning_content": "hm"}], {}, "reasoning_content in turn 2"),
        (TEMPLATE.replace(".content", ".content.split('|')[-1]"), chat("a", "hm|b"), {}, "the content in turn 2"),
        (TEMPLATE, chat("a", ""), {}, "turn 2 has no content"),
        (None, CHAT, {}, "no chat template"),
    ],
)
def test_what_a_template_drops_is_refused_by_name(tokenizer, template, turns, arguments, words):
    with pytest.raises(InputError, match=f"line 1.*{words}"):
        windows_of(tokenizer, Document("", None, turns, arguments), template)


def test_a_template_that_writes_the_date_writes_the_same_one_every_day(tokenizer):
    (tokens,) = windows_of(tokenizer, Document("", chat=CHAT), "{{ strftime_now('%F') }}" + TEMPLATE)
    assert "2025-01-01" in tokenizer.inner.decode(tokens.ids)


def with_sentencepiece(folder):
    """It has the tokens "▁y" and "?(", and puts a space before a text."""
    pieces = [*list(VOCABULARY)[:-3], "▁", "▁y", "?("]
    inner = Backend(models.BPE({piece: number for number, piece in enumerate(pieces)}, [("▁", "y"), ("?", "(")]))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.decoder = decoders.Metaspace(prepend_scheme="first")
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>").save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("prompt", "completion", "answer"),
    [("a?\n", "yes", "y e s"), ("a? ", "yes", "▁y e s"), ("a? ", "no", "▁ n o"), ("a?", "(b", "( b")],
)
def test_an_answer_follows_the_tokens_that_its_prompt_has_alone(tmp_path, prompt, completion, answer):
    tokenizer = Tokenizer(str(with_sentencepiece(tiny_model(tmp_path, "gpt2"))), None)
    (tokens,) = windows_of(tokenizer, Document(completion, prompt))
    assert tokenizer.inner.convert_ids_to_tokens(learned([tokens])) == [*answer.split(), "</s>"]
    assert tokens.ids == tokenizer.opening(Document(prompt), "") + learned([tokens])
    assert tokenizer.inner.decode(tokens.ids) == f"{prompt}{completion}</s>"


@given(st.text("a0 \n", min_size=1, max_size=9), st.text("a0 \n", min_size=1, max_size=9))
def test_with_a_token_for_each_character_just_the_completion_is_learned(tokenizer, prompt, completion):
    (tokens,) = windows_of(tokenizer, Document(completion, prompt))
    assert tokenizer.inner.decode(tokens.ids) == f"<s>{prompt}{completion}</s>"
    assert tokenizer.inner.decode(learned([tokens])) == f"{completion}</s>"


def test_a_text_that_names_the_first_token_does_not_get_another(tokenizer):
    assert windows_of(tokenizer, Document("b", "<s>a"))[0].ids == windows_of(tokenizer, Document("b", "a"))[0].ids


texts = st.text("abc ", min_size=1, max_size=40)
documents = st.tuples(texts, st.none() | texts).map(lambda pair: Document(*pair)) | st.lists(
    texts.map("a{}".format), min_size=2, max_size=5
).map(lambda contents: Document("", chat=chat(*contents)))


@given(documents, st.integers(2, 30))
def test_windows_learn_each_token_once_after_what_came_before_it(tokenizer, document, size):
    (whole,), windows = (windows_of(tokenizer, document, max_length=length) for length in (1000, size))
    places = iter(place for place, counts in enumerate(whole.learned) if counts)
    assert learned(windows) == learned([whole])
    for ids, counts, _ in windows:
        end = [next(places) for one in counts if one][-1] + 1
        assert len(ids) == len(counts) == min(size, end)
        assert not counts[0]
        assert ids[1:] == whole.ids[end - len(ids) + 1 : end]
        assert ids[0] == 1 or size < 8


@given(st.lists(documents, min_size=1, max_size=4), st.data())
def test_a_subset_has_all_windows_of_its_texts_padded_to_their_longest(tokenizer, documents, data):
    encoded = [windows_of(tokenizer, document, max_length=16) for document in documents]
    rows = data.draw(st.lists(st.integers(0, len(documents) - 1), min_size=1, max_size=3))
    samples = TextSamples.of(encoded, torch.zeros(len(documents), 0), True, 3).subset(torch.tensor(rows))
    batch = next(samples.batches([Request(torch.arange(len(samples)))], CPU))
    windows = [window for row in rows for window in encoded[row]]
    assert batch.labels.shape[1] == max(len(window.ids) for window in windows)
    for window, ids, mask, labels in zip(windows, *batch.tensors.values(), strict=True):
        assert (ids[mask == 1].tolist(), labels[labels >= 0].tolist()) == (window.ids, learned([window]))


def test_a_texts_windows_stay_at_one_site_and_on_one_side_as_one_record(tmp_path, base):
    file = write_lines(tmp_path / "texts.jsonl", [{"text": letter * 30} for letter in "abcdefghijklmnopqrst"])
    data = Data(name="text", path=str(file), split="iid", max_length=8)
    source, seen = open_source(data, 0, model=Model(name=f"hf:{base}")), []
    for site in (source.site_data(source.summary(), place, 2, validates=True) for place in range(2)):
        for part in filter(len, (site.validation, site.test, site.train)):
            letters = next(part.batches([Request(torch.arange(len(part)))], CPU)).tensors["input_ids"][:, 1].tolist()
            seen += set(letters)
        assert len(set(zip(letters, site.groups, strict=True))) == len(set(site.groups)) == len(set(letters))
    assert len(seen) == len(set(seen)) == 20


@pytest.mark.parametrize("settings", [{}, LORA | {"privacy.epsilon": 1.0}])
def test_every_answers_token_is_scored_however_short_the_window(tmp_path, settings):
    job = text_job(tmp_path, "gpt2", PAIRS | settings | {"data.max_length": 12, "federation.rounds": 1})
    run = federate(tmp_path / "run", job=job)
    final = overall(TrainedModel(run, False, {}).scores()) if settings else result(run)["final"]
    assert final["tokens"] == sum(len(r["a"]) + 1 for r in records(7, 1))


def test_a_stored_run_still_cuts_and_tokenises_a_pair_apart(tmp_path):
    data = in_run(Settings.model_construct(data=Data(max_length=7)), rules=rules_since(2)).data
    tokenizer = tokenizer_of_run(str(with_sentencepiece(tiny_model(tmp_path, "gpt2"))), data)
    (tokens,) = windows_of(tokenizer, Document("nothing", "a?"), max_length=7)
    assert (tokenizer.inner.decode(tokens.ids), sum(tokens.learned), tokens.cut) == ("a? not", 4, True)
    (tokens,) = windows_of(tokenizer, Document("", chat=CHAT), THINKS_LAST.replace("<s>", ""), 96)
    assert tokenizer.inner.decode(learned([tokens])) == "yes</s>hm no</s>"


def test_a_text_to_classify_is_cut_only_if_the_job_says_so(tmp_path):
    job, long = text_job(tmp_path, "bert", CLASSES | {"federation.rounds": 1}), {"a": "a" * 95, "colour": "red"}
    run, file = federate(tmp_path / "short", job=job), write_lines(tmp_path / "texts/test.jsonl", [long])
    for attempt in (lambda: federate(tmp_path / "long", job=job), lambda: predicted(run, file)):
        with pytest.raises(InputError, match=r"line 1 has 97 tokens.*data\.max_length = 96"):
            attempt()
    assert predicted(run, file, "--set", "data.max_length=96")[0]["prediction"]
    sites = result(federate(tmp_path / "cut", {"data.max_length": 96}, job))["sites"]
    assert sum(site["cut_texts"] for site in sites.values()) == 1


@pytest.mark.parametrize(("kind", "settings", "column"), [("bert", CLASSES, "a"), ("gpt2", PAIRS, "q")])
def test_predict_gives_back_rows_with_no_label_and_no_text(tmp_path, kind, settings, column):
    run = federate(tmp_path / "run", job=text_job(tmp_path, kind, settings | {"federation.rounds": 1}))
    empty = dict.fromkeys(("q", "a", "colour"), "")
    rows = [{"q": "a sky", "a": "a sky", "colour": "blue"}, empty | {"colour": "red"}, *[empty | {column: "a sky"}] * 2]
    (tmp_path / "new.csv").write_text("q,a,colour\n" + "".join(",".join(row.values()) + "\n" for row in rows))
    lines = write_lines(tmp_path / "new.jsonl", [{key: cell for key, cell in row.items() if cell} for row in rows])
    for file in (tmp_path / "new.csv", lines):
        found = predicted(run, file, "--max-new-tokens", 4)
        assert [{key: row[key] for key in empty} for row in found] == rows
        assert [row["prediction"] for row in found] == [first := found[0]["prediction"], "", first, first] != [""] * 4


BY_HEART = {"train.optimizer": "adamw", "train.lr": 0.02, "train.steps": 70, "federation.rounds": 1}


def learned_by_heart(folder, job, rows):
    for part in ("train", "test"):
        file = write_lines(folder / f"texts/{part}.jsonl", rows)
    return federate(folder / "run", BY_HEART | {"federation.sites": 1}, job), file


def test_predict_writes_the_completions_that_were_learned_by_heart(tmp_path):
    job, pairs = text_job(tmp_path, "llama", {}), {"a? ": "yes", "b? ": "no", "c?": "(d", "e?": " f"}
    with_sentencepiece(tmp_path / "base")
    run, file = learned_by_heart(tmp_path, job, [{"prompt": q, "completion": a} for q, a in pairs.items()])
    assert [row["prediction"] for row in predicted(run, file)] == list(pairs.values())
    long = write_lines(tmp_path / "long.jsonl", [{"prompt": "x" * 200}])
    assert len(predicted(run, long, "--set", "data.max_length=96")) == 1


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 8, "lora.targets": ["q_proj", "down_proj", "lm_head"]}])
def test_an_answer_stops_at_its_closing_token_also_after_export(tmp_path, monkeypatch, lora):
    job = text_job(tmp_path, "llama", lora)
    inner = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    inner.chat_template = "{{ tools[0].name if tools }}" + TEMPLATE.replace("</s>", "<unk>.")
    inner.save_pretrained(tmp_path / "base")
    rows = [{"messages": chat("?", name * 2), "tools": [{"name": name}]} for name in "xy"]
    run, _ = learned_by_heart(tmp_path, job, rows)
    rows[1] |= {"messages": chat("?", None), "tools": json.dumps(rows[1]["tools"])}
    assert [row["prediction"] for row in predicted(run, write_lines(tmp_path / "new.jsonl", rows))] == ["xx", "yy"]
    commands.export_model(build_parser().parse_args(["export-model", str(run), str(tmp_path / "out")]))
    monkeypatch.chdir(tmp_path / "out")
    exec((tmp_path / "out/README.md").read_text().split("```python")[1].split("```")[0], card := {})
    asked = inner.apply_chat_template(chat("?"), rows[0]["tools"], add_generation_prompt=True, return_tensors="pt")
    assert inner.decode(card["model"].generate(**asked, max_new_tokens=9)[0]).endswith("assistant:xx<unk>")


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "FacebookAI/xlm-roberta-base"]
)
def test_real_tokenizers_from_the_hub(name):
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(name, allow_patterns=["config.json", "tokenizer*", "special_tokens_map.json"])
    except Exception as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error!r:.100}")
    tokenizer = Tokenizer(folder, None)
    inner, template = tokenizer.inner, tokenizer.inner.chat_template
    for prompt in ("Is it gout? ", "Is it gout?\n", "### Answer:\n\n"):
        for completion in ("Yes, it is.", "42 mg", "é"):
            (tokens,) = windows_of(tokenizer, Document(completion, prompt))
            whole = inner(prompt + completion)["input_ids"]
            assert tokens.ids == whole + [inner.eos_token_id] * (whole[-1] != inner.eos_token_id)
            assert tokens.ids == tokenizer.opening(Document(prompt), "") + learned([tokens])
            assert inner.decode(learned([tokens])[:-1]).strip() == completion
    if template:
        (tokens,) = windows_of(tokenizer, Document("", chat=CHAT), template)
        assert tokens.ids == inner.apply_chat_template(CHAT)["input_ids"]
        assert inner.decode(learned([tokens])) == "yes<|im_end|>\nno<|im_end|>\n"
        asked = inner.apply_chat_template(CHAT[:-1], add_generation_prompt=True)["input_ids"]
        assert tokenizer.opening(Document("", chat=CHAT[:-1]), "") == asked
