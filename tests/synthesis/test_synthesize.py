"""`synthesize` from each kind of source, with a stand-in teacher, and once with a real llama-server."""

import json
import pickle
import re
import shutil
import zipfile
from collections import Counter
from pathlib import Path

import pytest

import nbtoolkit as nbt
from nbtoolkit import cli
from nbtoolkit.data.provenance import Provenance
from nbtoolkit.data.records import Reading
from nbtoolkit.exporters.gguf import llama_cpp
from nbtoolkit.model.teachers import ANSWERS_FOLDER, Teacher, object_schema
from nbtoolkit.synthesis.passages import Excerpt, read_documents
from nbtoolkit.synthesis.sifting import Pair, Sieve, answers_agree, asks_the_same, could_be_from_its_passage, groups_of
from nbtoolkit.synthesis.writing import _standing_alone
from tests import pictures, pipeline
from tests.endpoints import Raw, completion, serving
from tests.exporters.common import needs_llama_cpp
from tests.model.test_endpoint import ask
from tests.synthesis.common import needs_the_extra, teacher

pytestmark = needs_the_extra
HANDBOOK = nbt.sample_path("handbook")
HERE = Path(__file__).parent


@pytest.fixture
def server():
    with serving(teacher) as server:
        yield server


def made(server, source, *arguments, **options):
    return nbt.synthesize(source, server.endpoint(retries=0), *arguments, **{"progress": None} | options)


def texts(data):
    return [tuple(message["content"] for message in row["messages"]) for row in data]


def could_be_from(passage, question, answer):
    return could_be_from_its_passage(Pair(question, answer, Excerpt("a.md", None, "Harbour > Prices", passage)))


def groups(questions, answers, excerpt=None, **options):
    return groups_of([Pair(*pair, excerpt) for pair in zip(questions, answers, strict=True)], **options)


def write_pdf(path, *pages, has_picture=False):
    """A page without text has a picture that fills it."""
    picture = (
        "<</Subtype/Image/Width 1/Height 1/ColorSpace/DeviceGray/BitsPerComponent 8/Length 1>>stream\nx\nendstream"
    )
    resources = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>/XObject<</P 3 0 R>>>>"
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>", picture]
    for text in pages:
        drawn = "q 600 0 0 800 0 0 cm /P Do Q " * (has_picture or not text) + f"BT /F 12 Tf 9 400 Td ({text}) Tj ET"
        objects.append(f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]{resources}/Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(drawn)}>>stream\n{drawn}\nendstream")
    content, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(content):010} 00000 n \n"
        content += f"{number} 0 obj\n{body}\nendobj\n"
    trailer = f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R>>\nstartxref\n{len(content)}\n%%EOF\n"
    Path(path).write_bytes((content + table + trailer).encode())


def write_docx(path, **paragraphs):
    body = "".join(
        f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr><w:r><w:t>{text}</w:t></w:r></w:p>'
        for style, text in paragraphs.items()
    )
    space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("word/document.xml", f'<w:document xmlns:w="{space}"><w:body>{body}</w:body></w:document>')


# Documents


def test_each_kind_of_document_is_read_with_its_places_and_a_scan_is_named(server):
    Path("docs/more").mkdir(parents=True)
    markdown = "---\ntitle: x\n---\nTop\n===\n## Keys\nKeys hang by the door.\n```\n# no heading\n```\n# Next\n\n"
    Path("docs/a.md").write_text(markdown + "Owls hoot at night. " * 100)
    Path("docs/more/b.txt").write_bytes("The café opens at nine.\r\n".encode("utf-16"))
    page = (
        f"<nav>Home of the site</nav><h1>Boats</h1><script>x()</script><img src='{server.url}'><p>Boats leave at ten."
    )
    Path("docs/c.html").write_text(page)
    write_docx("docs/d.docx", Heading1="Bikes", Normal="Bikes stand in the yard.")
    write_pdf("docs/e.pdf", "", "Trains stop at the bridge.")
    write_pdf("docs/scan.pdf", "")
    Path("docs/broken.docx").write_text("not a zip")
    Path("docs/photo.png").write_text("")
    events = pipeline.Events()
    data = made(server, "docs", progress=events)
    assert {(each.file, each.page, each.heading, each.passage[:22]) for each in data.provenance} == {
        ("a.md", None, "Top > Keys", "Keys hang by the door."),
        ("a.md", None, "Next", "Owls hoot at night. Ow"),
        ("more/b.txt", None, None, "The café opens at nine"),
        ("c.html", None, "Boats", "Boats leave at ten."),
        ("d.docx", None, "Bikes", "Bikes stand in the yar"),
        ("e.pdf", 2, None, "Trains stop at the bri"),
    }
    assert max(len(each.passage) for each in data.provenance) <= 1200
    for words in ("scan.pdf has no text", "e.pdf has no text on page 1", "broken.docx cannot", "photo.png", "requests"):
        assert words in events.notes
    assert "Model-written by stand-in" in repr(data) and "a.md, Top > Keys" in repr(data)
    with pytest.raises(nbt.ToolkitError, match=r"scan\.pdf has no text"):
        read_documents([Path("docs/scan.pdf")], Reading(bool))


def test_short_facts_and_paragraphs_above_a_rule_are_read_and_pictures_are_not():
    picture = "data:image/png;base64," + "iVBORw0K" * 400
    Path("a.md").write_text(f"# Yearly fee\n$40\n# Logo\n![]({picture})\n\n[image1]: <{picture}>\n")
    Path("b.txt").write_text("The gate shuts at ten.\n-----\nKeys hang by the door.\n")
    write_pdf("c.pdf", "Scanned with CamScanner", has_picture=True)
    reading = Reading(bool)
    excerpts = read_documents([Path("a.md"), Path("b.txt"), Path("c.pdf")], reading)
    assert [(each.heading, each.passage[:8]) for each in excerpts] == [("Yearly fee", "$40"), (None, "The gate")]
    assert "c.pdf has no text" in " ".join(reading.notes)


def test_each_passage_of_a_long_table_has_its_header():
    cells = [(f"Pier {number}", f"{number} crowns") for number in range(150)]
    lines = "".join(f"| {pier} | {fee} |\n" for pier, fee in cells)
    Path("a.md").write_text(f"Fees are due.\n\n| Place | Fee |\n|---|--:|\n{lines}\n" + "Pay in cash. " * 90)
    rows = "".join(f"<tr><td>{pier}</td><td>{fee}</td></tr>" for pier, fee in [("Place", "Fee"), *cells])
    Path("b.html").write_text(f"<table>{rows}</table>")
    for file in ("a.md", "b.html"):
        passages = [each.passage for each in read_documents([Path(file)], Reading(bool))]
        assert len(passages) > 2 and "".join(passages).count("crowns") == 150
        assert all(text.count("| Place | Fee |") == ("crowns" in text) for text in passages)


@pytest.mark.parametrize(
    ("html", "passage"),
    [
        (
            "<table><tr><th>Grade<th>Days<th>Bonus<tr><td rowspan=2>A<td>25<td>100<tr><td colspan=2>none</table>",
            "| Grade | Days | Bonus |\n| --- | --- | --- |\n| A | 25 | 100 |\n| A | none | |",
        ),
        (
            "<table><tr><td>Plan<td>Price<td rowspan=2>a month<tr><form><td>Basic</td></form></table>",
            "| Plan | Price | a month |\n| --- | --- | --- |\n| Basic |  | a month |",
        ),
        ("<p>It lasts 10<sup>6</sup> cycles from May 1<sup>st</sup>.", "It lasts 10^6 cycles from May 1st."),
        ("<div class=accordion hidden>Refunds take 14 days.</div>", "Refunds take 14 days."),
    ],
)
def test_a_page_keeps_its_facts(html, passage):
    Path("a.html").write_text(html)
    assert [each.passage for each in read_documents([Path("a.html")], Reading(bool))] == [passage]


def test_a_statement_in_a_heading_is_read_and_underlined_titles_keep_their_levels():
    Path("a.md").write_text("# Rules of the site\n## Wear a helmet in hall 3\n## Notes\n## Sign in at gate 7\n")
    Path("b.rst").write_text("Leave\n-----\nIt is 30 days.\n\nSick\n~~~~\nIt is 10 days.\n\nPay\n---\nIt is monthly.\n")
    assert [(each.heading, each.passage) for each in read_documents([Path("a.md"), Path("b.rst")], Reading(bool))] == [
        ("Rules of the site", "Wear a helmet in hall 3"),
        ("Rules of the site", "Sign in at gate 7"),
        ("Leave", "It is 30 days."),
        ("Leave > Sick", "It is 10 days."),
        ("Pay", "It is monthly."),
    ]


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ("According to the text the fee is 40.", "The fee is 40."),
        ("The fee, according to the passage, is 40.", "The fee is 40."),
        ("The fee mentioned in the passage is 40.", "The fee is 40."),
        ("What is the fee, based on the text?", "What is the fee?"),
        ("The fee is based on the text length.", None),
        ("The fee is based on the text.", None),
        ("It decides according to the text of the treaty.", None),
    ],
)
def test_only_a_reference_to_the_passage_is_taken_out(written, kept):
    assert _standing_alone(written) == (kept or written)


def test_an_answer_that_its_passage_does_not_support_is_dropped(server):
    Path("a.md").write_text("# Timetable\nThe ferry leaves at 9. The bus leaves at 11. " + "Both are on time. " * 12)
    answers = ["At 9.", "At 8.", "At 11.", "I cannot answer that.", "Timetable", "Not at 9."]
    pairs = [{"question": f"According to the passage, ferry {n}?", "answer": a} for n, a in enumerate(answers)]

    def reply(asked):
        if "pairs" in asked.fields:
            return {"pairs": [*pairs, pairs[0]]}
        if "rewordings" in asked.fields:
            return {"rewordings": ["When is boat 0 in the text?", "When is bus 0?"]}
        if "answer" in asked.fields:
            return {"answer": "at 11" if "bus 0" in asked.prompt else "The ferry leaves at 9"}
        return {"supported": "Not at" not in asked.prompt}

    server.reply = reply
    data = made(server, "a.md")
    assert texts(data) == [("Ferry 0?", "At 9."), ("When is boat 0?", "At 9.")]
    assert data.dropped == {"unsupported": 4, "refused": 1, "duplicate": 1, "changed": 1}
    afresh = [asked.prompt.partition("</passage>")[2] for asked in server.requests if "answer" in asked.fields]
    assert afresh and not any(answer in prompt for prompt in afresh for answer in answers)


@pytest.mark.parametrize(
    ("first", "second", "agree"),
    [
        ("It is orange.", "The shuttle is painted orange", True),
        ("It seats twelve people.", "12", True),
        ("Yes.", "The shuttle is free.", True),
        ("The cat is named Pixel.", "orange", False),
        ("Ilsa Quill", "Ilsa Brandvold", False),
        ("It is 4 metres long.", "6 metres long", False),
        ("Yes, it is.", "No.", False),
        ("Yes.", "", False),
        ("The shuttle.", "The train.", False),
        ("橙色的。", "它是橙色", True),
    ],
)
def test_two_answers_agree_by_what_they_add(first, second, agree):
    assert answers_agree("What about the shuttle or the train?", first, second) == agree


@pytest.mark.parametrize(
    ("answer", "could_be"),
    [
        ("It costs 1200 crowns.", True),
        ("Ilsa sells them, in 3 sizes.", True),
        ("It costs 120 crowns.", False),
        ("There are four sizes.", False),
        ("Tickets are sold by Marta.", False),
        ("They glow because of phosphorus.", False),
        ("Prices", False),
    ],
)
def test_what_a_passage_lacks_cannot_come_from_it(answer, could_be):
    assert could_be_from("Ilsa sells tickets in three sizes. One costs 1,200 crowns.", "Tickets?", answer) == could_be


def test_a_question_must_be_about_its_passage():
    questions = ["What is the name of the canteen?", "What is the name of the water closet?"]
    passage = "The canteen is named Kettle."
    assert [could_be_from(passage, question, "Kettle") for question in questions] == [True, False]


def test_an_answer_is_not_spliced_from_a_sentence_on_another_subject():
    passage = (
        "Boats leave from the old pier. They return at dusk. Spare life jackets hang in the shed. A ride costs $5."
    )
    assert not could_be_from(passage, "Where is the old pier?", "The old pier is in the shed.")
    assert could_be_from(passage, "When are the boats back?", "At dusk.")
    assert could_be_from(passage, "What do I pay for the boats?", "A ride costs $5.")


def test_a_german_noun_is_not_taken_for_a_name():
    passage = "Die Fähre ist klein und kostet 12 Euro."
    assert could_be_from(passage, "Was kostet eine Fahrt?", "Eine Fahrt mit der Fähre kostet 12 Euro.")
    assert not could_be_from(passage, "Was kostet eine Fahrt?", "Eine Fahrt mit der Fähre kostet 15 Euro.")


def test_a_rewording_must_stay_the_same_question():
    rewordings = ["Where is pier three?", "Where is pier 4?", "The place of pier 3 is unknown."]
    assert [asks_the_same("Where do I find pier 3?", text) for text in rewordings] == [True, False, False]
    assert not asks_the_same("What is the canteen called?", "What is the water closet called?")


def test_rows_are_spread_over_the_documents_and_nothing_is_asked_twice(server):
    data = made(server, HANDBOOK, 15)
    assert len(set(texts(data))) == len(data) == 15 and not data.kinds.labels
    assert len({source.heading for source in data.provenance}) >= 5
    asked = len(server.requests)
    assert made(server, HANDBOOK, 15) == data and len(server.requests) == asked


def test_asking_for_more_rows_than_a_document_gives_ends_early(server):
    Path("a.md").write_text("Owls hoot at night.")
    events = pipeline.Events()
    assert len(made(server, "a.md", 500, progress=events)) == 3 and "of the 500 asked for" in events.notes
    assert sum("pairs" in asked.fields for asked in server.requests) == 2


@pytest.mark.parametrize(("source", "rows"), [(HANDBOOK, 12), ([{"question": "Why?", "answer": "So."}], 12)])
def test_no_more_requests_are_made_than_announced(server, source, rows):
    events = pipeline.Events()
    made(server, source, rows, progress=events)
    (announced,) = map(int, re.findall(r"up to (\d+) requests", events.notes))
    assert 0.8 * announced <= len(server.requests) <= announced


def test_a_job_that_continues_announces_what_is_left(server):
    Path("a.md").write_text(" ".join(f"Pier {number} is open to all boats on each day." for number in range(10)))
    server.reply = lambda asked: teacher(asked) if "pairs" in asked.fields else Raw(401)
    with pytest.raises(nbt.ToolkitError, match="401"):
        made(server, "a.md")
    events = pipeline.Events()
    with pytest.raises(nbt.ToolkitError, match="401"):
        made(server, "a.md", progress=events)
    assert "takes 10 requests" in events.notes


def test_short_answers_about_documents_are_no_labels_to_the_audit():
    def rows(passage):
        source = Provenance("big", passage=passage).as_extras()
        return [{"question": f"Q{n}?", "answer": f"Pier {min(n // 3, 1)}", "extras": source} for n in range(60)]

    assert nbt.audit(nbt.load_data(rows(None))).rare_labels
    assert not nbt.audit(nbt.load_data(rows("There are piers."))).rare_labels


def test_a_split_keeps_a_passage_on_one_side_unless_it_tests_recall(server):
    data = nbt.load_data(nbt.mix([made(server, HANDBOOK), pipeline.colours(4)]).shuffle().save("rows.jsonl"))
    assert not data.origin.warnings() and pickle.loads(pickle.dumps(data)).provenance == data.provenance

    def among(part, field):
        return {getattr(source, field) for source in part.provenance if source}

    one_passage = data.rows_at(n for n, source in enumerate(data.provenance) if source and "site" in source.heading)
    for seed in range(5):
        train, test = data.split(test_size=0.3, seed=seed)
        assert among(test, "passage") and not among(train, "passage") & among(test, "passage")
        train, test = one_passage.split(test_size=0.3, seed=seed)
        assert len(test) and not among(train, "group") & among(test, "group")
        train, test = data.split(test_size=10, seed=seed, recall=True)
        assert len(test) == 10 and all(test.provenance) and among(test, "group") <= among(train, "group")
    with pytest.raises(nbt.ToolkitError, match="several wordings"):
        pipeline.colours().split(recall=True)


def test_questions_that_reword_each_other_unasked_are_one_group():
    questions = ["When does the ferry leave?", "Who sells the tickets?", "When does the ferry depart?", "Where is it?"]
    assert groups(questions, ["At nine.", "Ilsa.", "At nine", "At nine."]) == [0, 1, 0, 3]
    questions = ["How do I reset my password?", "My password: how can I reset it?", "How do I reset my router?"]
    answers = ["Open Settings and choose Reset.", "Open Settings, then choose Reset.", "Hold its button down."]
    assert groups(questions, answers) == [0, 0, 2]


def test_loose_rewordings_are_one_group_unless_their_answers_are_labels():
    questions = ["What does a ticket cost?", "Tell me the price of admission.", "Any idea what I pay for a ticket?"]
    answers = ["14 crowns", "14 crowns.", "A ticket costs 14 crowns."]
    assert groups(questions, answers) == [0, 1, 0]
    assert groups(questions, answers, Excerpt("a.md", None, None, "A ticket costs 14 crowns.")) == [0, 0, 0]
    assert groups(questions, ["Buy one online, for 14 crowns a head."] * 3) == [0, 0, 0]
    assert groups(questions, ["billing"] * 3, are_labels=True) == [0, 1, 2]


def test_an_instruction_that_all_prompts_have_does_not_make_them_one_group():
    subjects = ["card lost", "wrong fee", "late parcel", "app crash", "new address", "close account"]
    subjects += ["double charge", "broken screen", "slow login", "missing refund"]
    questions = [f"Say which of our teams should get this ticket: {subject}" for subject in subjects]
    assert groups(questions, ["support"] * 10) == list(range(10))


# Prompts and examples


def test_prompts_are_answered_in_order_and_bad_answers_are_counted(server):
    bad = {
        "empty": " ",
        "cut": completion("Half", "length"),
        "sorry": "I\u2019m sorry, but I can\u2019t help with that.",
        "filter": completion(None, "content_filter"),
        "fail": Raw(500),
    }
    server.reply = lambda asked: bad.get(asked.prompt) or completion(asked.prompt.upper(), reasoning_content="Hm")
    Path("log.csv").write_text(
        "id,asked\n" + "".join(f"{n},{t}\n" for n, t in enumerate(["C#", *bad, "c# !", "C", "z"]))
    )
    data = made(server, "log.csv", 2, prompt="asked", system="Be brief.")
    assert list(data) == [
        {
            "messages": [
                {"role": role, "content": text} for role, text in zip(("system", "user", "assistant"), row, strict=True)
            ]
        }
        for row in [("Be brief.", "C#", "C#"), ("Be brief.", "C", "C")]
    ]
    assert data.dropped == {"empty": 1, "cut short": 1, "refused": 2, "failed": 1, "duplicate": 1}
    assert (data.extras[1]["id"], data.places[1].number, data.teachers) == ("7", 9, ("stand-in",))
    with pytest.raises(nbt.ToolkitError, match=r"No row.*1 cut short.*max_new_tokens"):
        made(server, ["cut"])


@pytest.mark.parametrize(
    ("text", "is_answer"),
    [
        ("I'm sorry to hear that. Call us.", True),
        ("I can't help but agree.", True),
        ("No, you cannot.", True),
        ("OpenShift serves as an AI platform.", True),
        ("The text does not contain any errors.", True),
        ("As an AI language model, I have no opinion.", False),
        ("I'm sorry, but I can't.", False),
        ("I'm sorry, but I can't find your order.", True),
        ("I apologize, but I am unable to give medical advice.", False),
        ("I can't offer a refund after 30 days, but I can send you a voucher.", True),
        ("Dear Tom, I must respectfully decline your invitation.", True),
        ("I must respectfully decline this request.", False),
        ("I refuse to answer that.", False),
        ("Leider kann ich Ihnen dabei nicht helfen.", False),
        ("Lo siento, no puedo ayudarte con eso.", False),
        ("抱歉 我无法回答这个问题。", False),
    ],
)
def test_a_refusal_is_told_from_an_answer(text, is_answer):
    assert Sieve().is_answer(text) == is_answer


def test_each_form_of_prompts_is_known_and_a_given_answer_stays(server):
    Path("log.txt").write_text("Why a?\nWhy b?\n")
    for source in ("log.txt", ["Why a?", "Why b?"], [{"x": "Why a?"}, {"x": "Why b?"}], nbt.load_data("log.txt")):
        assert texts(made(server, source)) == [("Why a?", "WHY A?"), ("Why b?", "WHY B?")]
    data = made(server, [{"question": "a", "answer": "mine"}, {"question": "b", "answer": ""}])
    assert texts(data) == [("a", "mine"), ("b", "B")] and [bool(each) for each in data.provenance] == [False, True]
    assert texts(made(server, ["sun", "rain"], labels=["dry", "wet"])) == [("sun", "dry"), ("rain", "wet")]


def test_naming_the_prompts_column_keeps_the_answers_that_people_wrote(server):
    rows = [{"asked": "a", "answer": "mine"}, {"asked": "b", "answer": ""}]
    assert texts(made(server, iter(rows), prompt="asked")) == [("a", "mine"), ("b", "B")]
    assert texts(made(server, iter(rows[:1]), prompt="asked")) == [("a", "A")]
    assert len(made(server, rows[:1], 5, prompt="asked", kind="examples")) == 5


def test_a_log_with_a_blank_line_has_a_prompt_on_each_line(server):
    Path("log.txt").write_text("Why a?\nWhy b?\nWhy c?\n\nWhy d?\nWhy e?\nWhy f?\n")
    data = made(server, "log.txt")
    assert [question[4] for question, _ in texts(data)] == list("abcdef")
    assert [place.number for place in data.places] == [1, 2, 3, 5, 6, 7]
    Path("log.txt").write_text("Ann: Is it open?\nBob: Which shop?\nAnn: The bakery.\n\nWhy a?\n")
    assert len(made(server, "log.txt")) == 2


def test_a_list_of_images_is_sent_as_pictures(server):
    server.reply = lambda asked: "A square."
    assert made(server, [pictures.picture("a.png"), pictures.picture("b c.png", "blue")], prompt="What is it?").images
    assert len(server.requests) == 2 and all("data:image/png" in repr(asked) for asked in server.requests)


def test_examples_give_more_of_their_kind(server):
    Path("qna.yaml").write_text("seed_examples:\n- {question: 'Case 5?', answer: It depends on the weather.}\n")
    data = made(server, "qna.yaml", 12)
    assert len(data) == 12 and data.dropped == {"duplicate": 1} and "weather" in server.requests[0].prompt
    seeds = [{"text": f"Day {n}", "label": label} for n, label in enumerate(["dry", "dry", "dry", "wet"])]
    assert Counter(answer for _, answer in texts(made(server, seeds, 20))) == {"dry": 10, "wet": 10}
    knowledge = "- context: Owls hoot at night.\n  questions_and_answers:\n  - {question: Who hoots, answer: Owls}\n"
    Path("qna.yaml").write_text("seed_examples:\n" + knowledge)
    assert texts(made(server, "qna.yaml"))[0] == (
        "What of owls hoot at night?\n\nOwls hoot at night.",
        "Owls hoot at night.",
    )


def test_new_examples_are_checked_against_their_context_or_by_the_teacher(server):
    long = "It takes five words {}."
    written = {"2 and 2?": "4", "2 and 3?": "6", "Why so?": long.format("well"), "Why not?": long.format("badly")}

    def reply(asked):
        if "examples" in asked.fields:
            return {"examples": [{"prompt": prompt, "answer": answer} for prompt, answer in written.items()]}
        if "pairs" in asked.fields:
            return {"pairs": [{"question": f"When do {who} hoot?", "answer": at} for who, at in hooting.items()]}
        if "<passage>" in asked.prompt or "rewordings" in asked.fields:
            return teacher(asked)
        if "answer" in asked.fields:
            return {"answer": "4" if asked.prompt.endswith("2?") else "5"}
        return {"supported": "badly" not in asked.prompt}

    server.reply = reply
    hooting = {"owls": "At 3.", "the owls": "At night."}
    context = "Owls hoot at night, as all who live near the wood know."
    seeds = [{"question": "1 and 1?", "answer": "2"}, {"question": "Who hoots?", "context": context, "answer": "Owls"}]
    rows = texts(made(server, seeds))
    assert rows[0] == (f"When do the owls hoot?\n\n{context}", "At night.") and "At 3." not in dict(rows).values()
    assert [question for question, _ in rows if context not in question] == ["2 and 2?", "Why so?"]


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ("missing.pdf", {}, "no file or folder missing.pdf"),
        ([HANDBOOK, "missing.pdf"], {}, "no file or folder missing.pdf"),
        ([str(HANDBOOK), "Annual report.pdf"], {}, "no file or folder Annual report.pdf"),
        ([str(HANDBOOK), "manuals/"], {}, "no file or folder manuals"),
        ([str(HERE), "polices"], {}, "no file or folder polices"),
        (["Staff Handbook.pdf", "Travel Policy.docx"], {}, "no file or folder Staff Handbook.pdf"),
        (HANDBOOK, {"kind": "prompts"}, "is Markdown"),
        (["a?"], {"rows": 0}, "rows is 0"),
        (["a?"], {"labels": "yes"}, "labels is 'yes'"),
        (["a?"], {"kind": "documents"}, "no document"),
        (["a?"], {"kind": "examples"}, "with its answer"),
        (["a?"], {"promt": "a"}, "Did you mean 'prompt'"),
        (HANDBOOK, {"labels": ["a"]}, "for prompts"),
    ],
)
def test_a_mistake_costs_no_request(server, source, options, words):
    with pytest.raises(nbt.ToolkitError, match=words):
        made(server, source, **options)
    assert not server.requests


# The other doors, the model card and what is stored


def test_the_command_and_the_card(server, tiny_model, capsys):
    teacher_flags = ["--teacher", server.url, "--teacher-model", "big"]
    assert cli.main(["synthesize", str(HANDBOOK), *teacher_flags, "--rows", "6", "--output", "a.jsonl", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == 6
    assert cli.main(["synthesize", "a.jsonl", *teacher_flags, "--output", "a.jsonl"]) == 2
    Path("logs").mkdir()
    shutil.copy("a.jsonl", "logs")
    assert cli.main(["synthesize", "logs", *teacher_flags, "--output", "logs/b.jsonl"]) == 2
    assert capsys.readouterr().err.count("outside their source") == 2
    _, run = pipeline.trained(tiny_model(), data=nbt.load_data("a.jsonl"), max_steps=1, verify=False)
    assert 'model-written rows, by: "big"' in (run.adapter_path / "README.md").read_text()
    assert len(nbt.list_runs()) == 1


def test_a_stored_run_and_its_export_name_their_teacher_and_hand_it_on():
    stored = shutil.copytree(HERE / "teachers_format_3", "stored")
    shutil.copytree(HERE.parent / "training" / "format_1" / "model", "model")
    (run,) = nbt.list_runs(Path(stored, "runs"))
    assert run.record.trained.teachers == ("big",)
    _, later = pipeline.trained("model", start_from="stored/exported", max_steps=1, verify=False)
    export = nbt.export(later, "adapter", format="adapter", check=False, progress=None)
    assert 'model-written rows, by: "big"' in Path(export, "README.md").read_text()
    assert json.loads(Path(export, "nbtoolkit.json").read_text())["teachers"] == ["big"]


def test_the_workbench_makes_rows_and_holds_out_rewordings(server, tiny_model):
    bench = nbt.Workbench(model=tiny_model())
    step = bench._data_step
    maker = step.maker
    maker.is_wanted.value, maker.source.value = True, str(HANDBOOK)
    maker.endpoint.url.value, maker.endpoint.model.value, maker.endpoint.key_variable.value = server.url, "big", "sk-1"
    step.buttons["Make the rows"].click()
    assert "not the key" in step.error and not maker.endpoint.key_variable.value
    step.buttons["Make the rows"].click()
    assert bench.picker.value.teachers == ("big",) and "Kept " in bench.static_html()
    step.held_out.kind.value = "rewordings"
    assert step.held_out.split.test and "recall=True" in bench.code
    bench.close()


def test_stored_answers_and_rows_of_format_1_are_read(server):
    frozen = Teacher(nbt.Endpoint("http://localhost:8000/v1", "big"), None).digest
    assert frozen == "a65f484d30baa38e"
    folder = Path("runs", ANSWERS_FOLDER, Teacher(server.endpoint(), None).digest)
    folder.mkdir(parents=True)
    shutil.copy(HERE / "answers_format_1.jsonl", folder)
    assert texts(made(server, ["Why?"])) == [("Why?", "Because.")] and not server.requests
    source = Provenance("big", "a.pdf", 2, "Boats", "Boats leave at ten.", "0123456789ab")
    assert nbt.load_data(HERE / "rows_format_1.jsonl").provenance == [source]


@needs_llama_cpp
def test_a_real_llama_server_and_a_loaded_model_teach(tiny_model, monkeypatch):
    pytest.importorskip("llguidance")
    model = pipeline.with_random_adapter(tiny_model(max_position_embeddings=2048))
    file = nbt.export(model, "tiny.gguf", check=False, progress=None)
    with llama_cpp.serving(file, 2048) as served:
        monkeypatch.setenv("TINY_KEY", served.key)
        url = f"http://127.0.0.1:{served.port}"
        endpoint = nbt.Endpoint(url, "tiny", "TINY_KEY")
        for source in (endpoint, model):
            data = nbt.synthesize(["sun", "rain", "fog"], source, labels=["dry", "wet"], progress=None)
            assert [question for question, answer in texts(data) if answer in ("dry", "wet")] == ["sun", "rain", "fog"]
        schema = object_schema(fine={"type": "boolean"})
        assert "fine" in json.loads(nbt.generate(endpoint, "Well?", schema=schema, progress=None))
        with pytest.raises(nbt.ToolkitError, match="context"):
            ask(Teacher(endpoint, None), ["long " * 3000])
        with pytest.raises(nbt.ToolkitError, match="status 401"):
            nbt.generate(nbt.Endpoint(url, "tiny"), "Well?", progress=None)
