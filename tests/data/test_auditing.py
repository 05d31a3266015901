"""The audit finds planted faults at their lines, and leaves alone rows that only look alike."""

import csv
import itertools
import json
import pickle
import random
from pathlib import Path

import pytest

import nbtoolkit as nbt
from nbtoolkit.cli import main
from nbtoolkit.data import auditing, load_data, samples
from nbtoolkit.data.report import Report
from tests.data.forms import write

INSTRUCTION = "You are a careful assistant at the help desk of a large bank, and you read each message twice. " * 3
STORY = (
    "The harbour town woke slowly under a grey sky, while fishing boats slid past the old lighthouse and gulls "
    "argued over scraps along the wet stone pier, where a baker was already selling warm bread."
)
TOPICS = {
    "cards": "card pin chip plastic contactless expired wallet swallowed",
    "payments": "transfer refund invoice payee charged twice receipt merchant",
    "login": "password username locked reset code device browser session",
}


def rows(*pairs):
    return load_data([{"prompt": prompt, "response": answer} for prompt, answer in pairs])


def tickets(count=150):
    chance = random.Random(0)
    labels = itertools.islice(itertools.cycle(TOPICS), count)
    return [
        (f"ticket {n} " + " ".join(chance.sample(TOPICS[label].split(), 4)), label) for n, label in enumerate(labels)
    ]


COPIES = [
    ("Where is my new card?", "  where IS my\nnew card"),
    ("My top-up didn't work", "Hi, my top up didnt work. Thank you!"),
    ("Why was my transfer declined today?", "Why was my trasnfer declined today?"),
    ("Why was my transfer declined today?", "Why was my transfr declined today?"),
    ("Why was my transfer declined today?", "Why was my tranxfer declined today?"),
    ("Why was my transfer declined?", "Hi there, why was my transfer declined? Thanks a lot :)"),
    ("Has my refund appeared?", "Has my refund apxeared?"),
    ("Café au lait", "Cafe\u0301 au\u200b lait"),
    ("Почему мой перевод снова был отклонён?", "почему мой пеервод снова был отклонён"),
    ("मेरा कार्ड अभी तक क्यों आया", "मेरा  कार्ड अभी तक क्यों आया।"),
    ("我的银行卡还没有收到", "我的银行卡 还没有收到呢。"),
    ("我昨天在网上申请的新银行卡到现在还没有收到怎么办", "我昨天在网上申请的新银行卡到现再还没有收到怎么办"),
    ("我昨天申请的银行卡还没有收到", "我昨天申请的银卡行还没有收到"),
    ("ฉันยังรอบัตรใหม่จากธนาคารตั้งแต่สัปดาห์ที่แล้ว", "ฉันยังรอบัตรใหม่จากธนาคารตังแต่สัปดาห์ที่แล้ว"),
    (STORY, STORY.replace("grey", "pale").replace("already ", "")),
]
DIFFERENT = [
    ("What is 12 + 3?", "What is 12 + 4?"),
    ("What is 12 - 3?", "What is 12 * 3?"),
    ("if a != b", "if a = b"),
    ("It came today :)", "It came today :("),
    ("Add 1 2", "Add 12"),
    ("How do I sort a list in C#?", "How do I sort a list in C?"),
    ("What is the capital of Iran?", "What is the capital of Iraq?"),
    ("How do I enable my card?", "How do I disable my card?"),
    ("How do I lock my card?", "How do I unlock my card?"),
    (
        "I did get the new card that you sent to me last week",
        "I did not get the new card that you sent to me last week",
    ),
    ("Translate: desert", "Translate: dessert"),
    (
        "Where is the parcel of my order 10452, which I placed last week?",
        "Where is the parcel of my order 10425, which I placed last week?",
    ),
    ("请问从北京到上海的火车票多少钱", "请问从南京到上海的火车票多少钱"),
    ("我想给我的朋友订三张明天晚上从北京到上海的火车票", "我想给我的朋友订四张明天晚上从北京到上海的火车票"),
]


@pytest.mark.parametrize(("first", "second"), COPIES)
def test_a_small_edit_is_a_duplicate_and_a_leak(first, second):
    assert nbt.audit(rows((first, "yes"), ("Another thing", "no"), (second, "yes"))).duplicates == [[0, 2]]
    assert nbt.audit(rows((first, "yes")), rows(("Another thing", "no"), (second, "yes"))).leaks == [1]


@pytest.mark.parametrize("before", ["", INSTRUCTION], ids=["bare", "in a template"])
@pytest.mark.parametrize(("first", "second"), DIFFERENT)
def test_one_meaningful_word_makes_another_prompt(first, second, before):
    for answer in ("yes", "no"):
        found = nbt.audit(rows((before + first, "yes"), (before + second, answer), (before + "Hm", "no")))
        assert not found.duplicates and not found.conflicts


def test_a_typo_of_a_short_word_is_known_by_the_rows_that_spell_it_right():
    found = nbt.audit(rows(("Can I top up my card?", "a"), ("My top up failed", "b"), ("Can I tox up my card?", "a")))
    assert found.duplicates == [[0, 2]]


def test_json_records_are_no_rare_or_misspelt_labels_and_their_order_of_keys_does_not_count():
    names = ["Hanna"] * 12 + ["Hannah", "Ben", "Ben"]
    pairs = [(f"Order {n} is for {name}", json.dumps({"name": name, "paid": True})) for n, name in enumerate(names)]
    found = nbt.audit(rows(*pairs, (pairs[0][0], '{"paid":true,"name":"Hanna"}')))
    assert [finding.kind for finding in found.findings] == ["duplicates"] and found.duplicates == [[0, 15]]


def test_among_rows_of_one_template_only_the_planted_copies_are_found():
    slots = itertools.product(["open", "close", "freeze"], TOPICS["cards"].split(), ["Paris", "Rome", "Oslo"], range(9))
    pairs = [(INSTRUCTION + "I want to {} my {} in {} on day {}".format(*slot), slot[0]) for slot in slots]
    pairs += [
        (INSTRUCTION + f"Explain the word {word}", "open") for word in ("large", "barge", "largo", "help", "held")
    ]
    copies = [(pairs[5][0].replace("careful", "carefl", 1), "open"), (pairs[70][0].replace("want", "wnat"), "close")]
    found = nbt.audit(rows(*pairs, *copies))
    assert (found.duplicates, found.conflicts) == ([[5, len(pairs)]], [[70, len(pairs) + 1]])


def test_the_faults_of_labels_are_found_and_can_be_dropped():
    pairs = tickets()
    wrong = {3: "login", 40: "cards", 80: "payments"}
    for index, label in (wrong | {6: "Cards", 7: "paymnets", 10: "payment"}).items():
        pairs[index] = pairs[index][0], label
    pairs += [("Do you sell umbrellas?", "shop"), (pairs[0][0].upper(), "cards"), (pairs[0][0], "login")]
    data = rows(*pairs)
    found = nbt.audit(data)
    assert set(found.suspects) == {*wrong, 152}
    assert sorted(map(sorted, found.spellings)) == [["Cards", "cards"], ["payment", "payments", "paymnets"]]
    assert (found.rare_labels, found.duplicates, found.conflicts) == ({"shop": 1}, [[0, 151]], [[0, 151, 152]])
    assert found.to_drop("conflicts") == [152] and len(data) == 153
    cleaned = data.without(found.to_drop(*(finding.kind for finding in found.findings)))
    assert len(cleaned) == 144 and not nbt.audit(cleaned).findings
    with pytest.raises(nbt.ToolkitError, match="Did you mean 'leaks'"):
        found.to_drop("leak")


def test_labels_that_are_alike_are_not_spellings_and_random_ones_have_no_suspects():
    labels = ["class_a"] * 8 + ["class_b", "A", "A-", "A+", "C", "C#", "1", "-1", "Iceland", "Ireland", "xl", "xxl"]
    chance = random.Random(0)
    found = nbt.audit(rows(*((prompt, chance.choice(labels)) for prompt, _ in tickets(300))))
    assert not found.spellings and not found.suspects and "could not be looked for" in repr(found)


def test_a_letter_in_front_makes_another_label():
    labels = ["symptomatic"] * 40 + ["asymptomatic"] * 6 + ["prepayment"] * 40 + ["repayment"] * 6 + ["symptomtic"] * 6
    found = nbt.audit(rows(*((f"Case {number}", label) for number, label in enumerate(labels))))
    assert list(map(sorted, found.spellings)) == [["symptomatic", "symptomtic"]]


@pytest.mark.parametrize("count", [112, 240])
def test_a_weak_classifier_names_few_suspects_in_clean_data_and_says_that_it_is_weak(count):
    found = nbt.audit(load_data(Path(samples.__file__).with_name("tickets_train.jsonl"))[:count])
    assert len(found.suspects) <= count // 25 and "may have been missed" in repr(found)


def test_pairs_plain_text_and_free_text_get_the_checks_that_apply():
    sides = [("good", "bad"), ("good", "worse"), ("Good.", "bad"), ("worse", "good")]
    start = "This is a story that is, all in all, "
    pairs = [{"prompt": "Tell a story", "chosen": start + good, "rejected": start + bad} for good, bad in sides]
    found = nbt.audit(pairs)
    assert (found.duplicates, found.conflicts) == ([[0, 2]], [[1, 3]])

    texts = [{"text": text} for text in (STORY, "Something else", STORY.replace("warm", "fresh"))]
    found = nbt.audit(texts, texts[1:2])
    assert (found.duplicates, found.conflicts, found.leaks, found.suspects) == ([[0, 2]], [], [0], [])

    calls = [json.dumps({"summary": STORY, "urgent": urgent}) for urgent in (True, False)]
    found = nbt.audit(rows(("Tell", STORY), ("Tell", STORY.replace("grey", "pale")), *(("Sum up", c) for c in calls)))
    assert (found.duplicates, found.conflicts, found.rare_labels) == ([[0, 1]], [[2, 3]], {})


def test_a_leak_is_known_under_another_system_prompt_or_template_and_in_an_earlier_turn():
    cells = [{"q": "Where is my card?", "a": "cards"}, {"q": "Who are you?", "a": "other"}]
    train = load_data(cells, prompt="Ticket: {q}", response="a", system="Sort it.")
    assert nbt.audit(train, load_data(cells[1:], prompt="q", response="a", system="Be brief.")).leaks == [0]
    mixed = nbt.mix([train, rows(("Another thing", "no"))])
    assert nbt.audit(mixed, train[1:]).leaks == [0] and nbt.audit(train[1:], mixed).leaks == [1]
    turns = zip(itertools.cycle(["user", "assistant"]), ["Who are you?", "A bot.", "Why?", "Just so."])
    chat = [{"messages": [{"role": role, "content": text} for role, text in turns]}]
    assert nbt.audit(chat, rows(("Why?", "So."), ("who are you", "Me."))).leaks == [1]


@pytest.mark.parametrize("limit", ["_MOST_BYTES_FOR_EDITS", "_MOST_BYTES_IN_A_PREVIEW"])
def test_the_preview_of_large_data_says_what_it_has_not_looked_for(monkeypatch, limit):
    data = rows(*tickets(9))
    assert "Left to the audit" not in repr(auditing.with_cheap_checks(Report.of(data), data, None))
    monkeypatch.setattr(auditing, limit, 10)
    report = auditing.with_cheap_checks(Report.of(data), data, data[:2])
    assert "Left to the audit" in repr(report) and (report.test_rows, report.test_rows_in_train) == (2, 2)


FILE = 'prompt,response\n"Two\nlines",a\n\n=1+<b>,b\nsky,a\n"two LINES",a\nsea,b\n=1+<b>,a\n'


def test_findings_have_the_lines_of_the_file_however_the_rows_were_chosen():
    write("one.csv", FILE)
    write("two.jsonl", '\n{"prompt": "Sky!", "response": "a"}\n')
    train, test = load_data("one.csv").shuffle(seed=3)[::-1].split(test_size=1, stratify=True)
    data = pickle.loads(pickle.dumps(nbt.mix([test, train, "two.jsonl", rows(("x", "y"))]).without(-1)))
    found = nbt.audit(load_data(data, system="Sort."))
    with found.save("audit.csv").open(encoding="utf-8-sig") as file:
        saved = list(csv.DictReader(file))
    assert {(row["file"], row["line"]) for row in saved if row["finding"] == "duplicates"} == {
        *(("one.csv", line) for line in "267"),
        ("two.jsonl", "2"),
    }
    assert {(row["line"], row["prompt"]) for row in saved if row["finding"] == "conflicts"} == {
        ("5", "'=1+<b>"),
        ("9", "'=1+<b>"),
    }
    for page in (found._repr_html_(), found.save("audit.html").read_text(encoding="utf-8")):
        assert "one.csv, line 9" in page and "=1+&lt;b&gt;" in page and "=1+<b>" not in page
    assert "two.jsonl, line 2" in repr(found)
    with pytest.raises(nbt.ToolkitError, match=r"\.csv, \.jsonl, \.json or \.html"):
        found.save("audit.pdf")
    with pytest.raises(nbt.ToolkitError, match="nbtoolkit did not write it"):
        found.save("one.csv")


def test_the_command_prints_saves_and_cleans(capsys):
    write("one.csv", FILE)
    write("test.csv", "prompt,response\nsnow,a\nSEA,b\n")
    assert main(["audit", "one.csv", "--test", "test.csv", "--output", "a.json", "--cleaned", "clean.jsonl"]) == 0
    assert "test.csv, line 3" in capsys.readouterr().out
    assert json.loads(Path("a.json").read_text(encoding="utf-8"))["leaks"] == [1]
    assert load_data("clean.jsonl") == load_data("one.csv").without([3, 4])
    assert main(["audit", "one.csv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["conflicts"] == [[1, 5]]
    assert main(["audit", "one.csv", "--drop", "conflicts"]) == 2
    assert main(["audit", "one.csv", "--output", "one.csv", "--overwrite"]) == 2
    assert Path("one.csv").read_text(encoding="utf-8") == FILE


def test_rows_without_an_answer_are_found_only_beside_rows_with_one():
    found = nbt.audit(rows(("Where is it?", "delivery"), ("Anyone there?", ""), ("Refund me", "billing")))
    assert found.empty_answers == found.to_drop("empty_answers") == [1]
    assert not nbt.audit(load_data([{"prompt": "Where is it?"}, {"prompt": "Refund me"}], response="")).findings
    assert not nbt.audit(load_data([{"text": "Snow is white."}, {"text": "Grass is green."}])).findings
