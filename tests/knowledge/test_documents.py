"""A folder with each kind of file, in English and Chinese. LibreOffice wrote the documents in `files/`."""

import io
import json
import quopri
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from email.message import EmailMessage
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters
from pypdf import PdfWriter
from pypdf.annotations import FreeText
from support import ROOT

from toolbus.knowledge import formats
from toolbus.knowledge.formats import Gap
from toolbus.knowledge.formats.decoding import decode
from toolbus.knowledge.server import create
from toolbus.knowledge.settings import KnowledgeSettings
from toolbus.knowledge.worker import MAX_MEMORY, Stopped, Worker

FILES = Path(__file__).parent / "files"
TEXTS = {
    "note.txt": "The spare key is under the geranium.\n备用钥匙在花盆下面。\n",
    "TODO": "Renew the allotment.\n续签菜园。\n",
    "app.log.1": "INFO started\n" * 40 + "ERROR quota exceeded 磁盘空间不足\n",
    "page.html": "<title>Clinic</title><script>unseen</script><h2>Hours</h2><p>Vac<b>cines</b> at 9<p>周六接种疫苗",
    "stock.csv": 'Stock list\n\nPart{0}Price\nGasket{0}"1,50"\n螺丝刀{0}12\n',
    "order.json": json.dumps({"order": {"item": "Telescope", "备注": ["送到传达室"]}}, indent=1),
    "chat.jsonl": json.dumps({"said": "Marmalade 橘子酱"}) + "\n{}\n",
    "people.vcf": "BEGIN:VCARD\nVERSION:3.0\nFN:Imogen 欧阳\nitem1.TEL;type=CELL:555 0142\nEND:VCARD\n",
    "plan.ics": "BEGIN:VCALENDAR\nBEGIN:VEVENT\nDTSTART:20270601T090000Z\nSUMMARY:Regatta 龙舟比赛\nEND:VEVENT\n"
    "END:VCALENDAR",
    "bare.eml": "Subject: 停水通知\n\nThe plumber comes at ten. 请提前储水。\n",
}
# A question, then the file, the location and a part of the passage that answers it.
ANSWERS = [
    ("Where is the spare key?", "note.txt", "", "geranium"),
    ("备用钥匙在哪里", "note.txt", "", "花盆"),
    ("allotment", "TODO", "", "Renew"),
    ("菜园", "TODO", "", "续签"),
    ("quota", "app.log.1", "", "ERROR"),
    ("磁盘", "app.log.1", "", "ERROR"),
    ("When are vaccines given?", "page.html", "", "Hours\nVaccines at 9"),
    ("什么时候接种疫苗", "page.html", "", "周六"),
    ("price of a gasket", "stock.csv", "rows 1-5", "Part | Price\nGasket | 1,50"),
    ("螺丝刀多少钱", "stock.csv", "rows 1-5", "螺丝刀 | 12"),
    ("telescope", "order.json", "", "item: Telescope"),
    ("传达室", "order.json", "", "送到传达室"),
    ("marmalade", "chat.jsonl", "", "橘子酱"),
    ("橘子酱", "chat.jsonl", "", "Marmalade"),
    ("Imogen's phone", "people.vcf", "", "Phone (cell): 555 0142"),
    ("欧阳的电话", "people.vcf", "", "555 0142"),
    ("regatta", "plan.ics", "", "2027-06-01"),
    ("龙舟", "plan.ics", "", "2027-06-01"),
    ("plumber", "bare.eml", "", "请提前储水"),
    ("停水", "bare.eml", "", "Subject: 停水通知"),
    ("How much is the deposit?", "lease.pdf", "page 1", "2,400 euros"),
    ("可以饲养猫吗", "lease.pdf", "page 2", "三千元"),
    ("parking fee", "lease.docx", "", "Parking 车位 | 85"),
    ("可以饲养猫吗", "lease.docx", "", "三千元"),
    ("海港物业", "lease.docx", "header", "Harbour"),
    ("HL-7741", "lease.docx", "footer", "Reference"),
    ("boiler repair", "budget.xlsx", "sheet Budget, rows 1-6", "Boiler repair | 2027-03-09 | 0.3 | 15%"),
    ("household total", "budget.xlsx", "sheet Budget, rows 1-6", "Total |  | 1200.3"),
    ("Ottilie", "budget.xlsx", "sheet Budget, comments and text boxes", "Ask for"),
    ("高铁票", "budget.xlsx", "sheet 报销, rows 1-2", "553.5"),
    ("kestrel", "launch.pptx", "slide 1", "Notes: Mention the kestrel discount"),
    ("成都门店", "launch.pptx", "slide 2", "成都 | 12"),
    ("visitors in autumn", "launch.pptx", "slide 2", "310 | 420"),
    ("deposit", "forward.eml", "attachment first.eml, attachment 合同.pdf, page 1", "2,400 euros"),
    ("饲养", "forward.eml", "attachment first.eml, attachment 合同.pdf, page 2", "三千元"),
]


def make_folder(tmp_path, encoding="utf-8", newline="\n", separator=","):
    folder = shutil.copytree(FILES, tmp_path / "me")
    for name, text in TEXTS.items():
        (folder / name).write_bytes(text.replace("{0}", separator).replace("\n", newline).encode(encoding))
    inner = EmailMessage()
    inner.set_content("Signed.")
    inner.add_attachment((FILES / "lease.pdf").read_bytes(), "application", "octet-stream", filename="合同.pdf")
    outer = EmailMessage()
    outer["Subject"] = "Papers"
    outer.set_content("See below.")
    outer.add_attachment(inner, filename="first.eml")
    outer.add_attachment((FILES / "scan.pdf").read_bytes(), "application", "pdf", filename="id.pdf")
    (folder / "forward.eml").write_bytes(bytes(outer))
    return folder


def opened(folder, **settings):
    return create(KnowledgeSettings((str(folder),), **settings), folder.parent / "state").client()


def check_answer(passages, name, location, text):
    best = next(each for each in passages if each["source"] == f"me/{name}")
    assert best["location"] == location and text in best["text"]
    # Only the lease is there more than once: in two formats, and as an attachment.
    assert best is passages[0] or name in ("lease.pdf", "lease.docx", "forward.eml")


def read(name, data):
    return list(formats.read(name, data))


def pdf(*names, **encryption):
    writer = PdfWriter()
    for name in names:
        writer.append(FILES / name)
    if encryption:
        writer.encrypt(algorithm="AES-128", **encryption)
    writer.write(saved := io.BytesIO())
    return saved.getvalue()


def edited(name, part, change):
    with zipfile.ZipFile(FILES / name) as old, zipfile.ZipFile(saved := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new:
        for each in old.namelist():
            new.writestr(each, change(old.read(each)) if each == part else old.read(each))
    return saved.getvalue()


@pytest.mark.parametrize("saved", [("utf-8", "\n", ","), ("gbk", "\r\n", ";"), ("utf-16", "\r\n", "\t")], ids=str)
async def test_each_file_answers_a_question_however_it_was_saved(tmp_path, saved):
    async with opened(make_folder(tmp_path, *saved)) as client:
        for question, *answer in ANSWERS:
            check_answer((await client.call("search", query=question)).data["passages"], *answer)
        assert (await client.call("search", query="unseen")).data["passages"] == []


async def test_the_portable_archive_reads_them_all_on_a_bare_python(tmp_path, home):
    archive = tmp_path / "portable.pyz"
    subprocess.run([sys.executable, ROOT / "scripts/portable.py", "-o", archive], check=True)
    arguments = ["-IS", str(archive), "--knowledge", str(make_folder(tmp_path, "gbk"))]
    command = StdioServerParameters(command=sys.executable, args=arguments, env={"TOOLBUS_HOME": str(home)})
    async with Client(command) as client:
        for question, *answer in ANSWERS:
            check_answer(
                (await client.call_tool("search", {"query": question})).structured_content["passages"], *answer
            )
        found = await client.call_tool("events", {"from": "2027-06-01", "to": "2027-06-01", "timezone": "Asia/Tokyo"})
    assert [each["start"] for each in found.structured_content["events"]] == ["2027-06-01T18:00:00+09:00"]


async def test_every_file_is_either_indexed_or_named_with_its_reason(tmp_path):
    folder = make_folder(tmp_path)
    old_office = b"\xd0\xcf\x11\xe0" + bytes(600)
    unreadable = {
        "locked.pdf": (pdf("lease.pdf", user_password="secret"), "locked with a password"),
        "passport.pdf": (pdf("scan.pdf"), "It is scanned"),
        "cut.pdf": (pdf("lease.pdf")[:900], "damaged"),
        "cut.docx": ((FILES / "lease.docx").read_bytes()[:900], "damaged"),
        "locked.xlsx": (old_office + "EncryptedPackage".encode("utf-16-le"), "locked with a password"),
        "old.doc": (old_office, "Office 97-2003"),
        "~$lease.docx": (b"\x05Admin", "lock file"),
        "photo.jpg": (b"\xff\xd8\xff", "end in .jpg"),
        "empty.txt": (b"", "empty"),
        "blank.md": (b"\n\n", "no text"),
        "program": (b"\x7fELF" + bytes(100), "binary"),
        "id_ed25519": (b"-----BEGIN OPENSSH PRIVATE KEY-----\nabc", "private key"),
    }
    for name, (data, _) in unreadable.items():
        (folder / name).write_bytes(data)
    (folder / "mixed.pdf").write_bytes(pdf("lease.pdf", "scan.pdf"))
    async with opened(folder) as client:
        listed = (await client.call("list_sources")).data
        assert {*listed["files"], *listed["left_out"]} == {f"me/{each.name}" for each in folder.iterdir()}
        for name, (_, reason) in unreadable.items():
            assert reason in listed["left_out"][f"me/{name}"]
            assert reason in (await client.call("read", source=f"me/{name}")).text
        assert listed["incomplete"].keys() == {"me/mixed.pdf", "me/forward.eml"}
        assert "The attachment id.pdf of 'Papers': It is scanned" in listed["incomplete"]["me/forward.eml"]
        assert "Page 3 is scanned" in (await client.call("read", source="me/mixed.pdf")).data["note"]
        note = (await client.call("search", query="my passport number")).data["note"]
        assert "me/passport.pdf matches by its name, but is left out. It is scanned" in note


async def test_an_enormous_file_costs_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr("toolbus.knowledge.indexer.FIRST_TRY", 1)
    (folder := tmp_path / "me").mkdir()
    (folder / "note.txt").write_text("geranium " * 20_000)
    rows = b"<row><c><v>7</v></c></row>" * 2_000_000 + b"</sheetData>"
    sheet = "xl/worksheets/sheet2.xml"
    (folder / "long.xlsx").write_bytes(edited("budget.xlsx", sheet, lambda xml: xml.replace(b"</sheetData>", rows)))
    async with opened(folder, max_read_time=2.5) as client:
        notices = await client.listen("knowledge://me/long.xlsx")
        while "Still indexing" in (listed := (await client.call("list_sources")).data)["note"]:
            await notices.get()
        assert "stopped after 2.5 s" in (listed["incomplete"] | listed["left_out"])["me/long.xlsx"]
        assert (await client.call("search", query="geranium")).data["passages"]


async def test_a_long_log_is_indexed_in_the_background_and_follows_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("toolbus.knowledge.indexer.LONG_TEXT", 10)
    (folder := tmp_path / "me").mkdir()
    async with opened(folder, refresh=0) as client:
        notices = await client.listen("knowledge://me/app.log")
        for word in ("started", "stopped"):
            with (folder / "app.log").open("a") as log:
                log.write(f"The service has {word}.\n")
            while not (await client.call("search", query=word)).data["passages"]:
                await notices.get()


def test_text_under_the_ending_of_a_document_is_read_and_reported():
    section, gap = read("a.docx", b"Not found")
    assert section.text == "Not found" and "not what its name says" in gap.reason


def test_a_reader_cannot_take_more_than_its_memory():
    with closing(Worker()) as worker:
        with pytest.raises(Stopped) as stop:
            next(worker.run(60, bytes, MAX_MEMORY))
        assert not stop.value.timed_out
        assert next(worker.run(60, bytes, MAX_MEMORY // 8)) == 0


async def test_an_index_of_the_last_release_picks_up_what_it_skipped(tmp_path):
    folder = make_folder(tmp_path, "gbk")
    (tmp_path / "state").mkdir()
    with closing(sqlite3.connect(old := tmp_path / "state/index-0123456789abcdef.db")) as db, db:
        db.execute("CREATE TABLE files (source TEXT PRIMARY KEY, stamp TEXT, problem TEXT) WITHOUT ROWID")
        info = (folder / "note.txt").stat()
        stamp = f"{info.st_mtime_ns} {info.st_ctime_ns} {info.st_size}"
        db.execute("INSERT INTO files VALUES ('me/note.txt', ?, 'It is not UTF-8 or UTF-16.')", [stamp])
    async with opened(folder) as client:
        assert {"me/note.txt", "me/lease.pdf"} <= set((await client.call("list_sources")).data["files"])
    assert not old.exists()


@pytest.mark.parametrize("name", ["lease.pdf", "lease.docx", "budget.xlsx", "launch.pptx"])
@pytest.mark.parametrize("wrong", ["a.txt", "a.PDF", "a.download"])
def test_a_document_is_known_by_its_content(name, wrong):
    data = (FILES / name).read_bytes()
    sections = read(wrong, data)
    assert sections == read(name, data) and not isinstance(sections[-1], Gap)


@pytest.mark.parametrize("data", [b"<table><tr><td>a<td>b</table>", b"a\tb", b"sep=;\na;b"])
def test_text_that_was_exported_as_excel(data):
    assert read("report.xls", data)[0].text.strip() == "a | b"


def test_a_pdf_that_only_forbids_copying_is_read():
    assert "deposit" in read("a.pdf", pdf("lease.pdf", user_password="", owner_password="secret"))[0].text


def test_a_pdf_whose_fonts_hide_their_characters_is_not_indexed_as_noise():
    [gap] = read("a.pdf", (FILES / "lease.pdf").read_bytes().replace(b"/ToUnicode", b"/Elsewhere"))
    assert "Pages 1, 2 are set in a font" in gap.reason


def test_a_date_in_a_built_in_format_of_chinese_excel():
    data = edited("budget.xlsx", "xl/styles.xml", lambda xml: xml.replace(b'<xf numFmtId="165"', b'<xf numFmtId="31"'))
    assert b'<xf numFmtId="31"' in zipfile.ZipFile(io.BytesIO(data)).read("xl/styles.xml")
    assert "Boiler repair | 2027-03-09" in read("a.xlsx", data)[0].text


def test_every_passage_of_a_long_table_names_the_columns():
    rows = [f"part {number};{number},5\n" for number in range(500)]
    sections = read("a.csv", "".join(["Stock, as of today\n", "Part;Price\n", *rows]).encode())
    assert len(sections) > 3 and all(each.text.startswith("Part | Price\n") for each in sections[1:])
    lines = [line for each in sections for line in each.text.splitlines(True) if line.startswith("part")]
    assert lines == [row.replace(";", " | ") for row in rows]


@pytest.mark.parametrize("charset", ["UTF-8", "GB2312"])
def test_a_contact_as_phones_export_it(charset):
    address = quopri.encodestring((";;" + "杭州市西湖区文三路" * 3 + ";;;;").encode(charset)).decode()
    card = f"""BEGIN:VCARD
VERSION:2.1
FN;CHARSET={charset};ENCODING=QUOTED-PRINTABLE:{quopri.encodestring("王伟".encode(charset)).decode()}
TEL;CELL;PREF:13800138000
ADR;HOME;CHARSET={charset};ENCODING=QUOTED-PRINTABLE:{address}
PHOTO;ENCODING=BASE64;JPEG:/9j/4AAQ
 SkZJRg==

BDAY:19900105
END:VCARD
"""
    [contact] = read("a.vcf", card.replace("\n", "\r\n").encode())
    assert contact.title == "王伟"
    assert contact.text.splitlines()[1:4] == [
        "Phone (cell): 13800138000",
        f"Address (home): {'杭州市西湖区文三路' * 3}",
        "Birthday: 1990-01-05",
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, "gbk") for text in ("西湖", "买牛奶", "wifi密码 abc123", "id,name\n" * 99 + "1,张三")),
        *((text, "cp1252") for text in ("café", "Müller Straße", "I don’t know. " * 20, "Il conto è pronto")),
        ("發票在這裡，請查收。明天下午三點在會議室開會，請準時參加。", "big5"),
        ("Привет, встреча завтра в три часа дня в большом зале на втором этаже.", "cp1251"),
        ("내일 회의", "cp949"),
        *(("会議は明日です", encoding) for encoding in ("cp932", "euc-jp")),
        ("Yarın toplantı var, görüşürüz", "cp1254"),
        ("Η συνάντηση είναι την Παρασκευή.", "cp1253"),
        ("Встреча завтра", "koi8-r"),
        ("الاجتماع غدا صباحا", "cp1256"),
        *((text, "gbk") for text in ("Call 张伟 about it", "报销单", "磁盘")),
        *((text, "cp1252") for text in ("naïve résumé", "It’s £5 – “ok”", "He said “yes”…")),
        ("明天開會", "big5"),
        ("Spotkanie w piątek, proszę przynieść książkę.", "cp1250"),
        ("Le café est fermé à midi", "mac-roman"),
    ],
)
def test_short_text_is_read_in_the_likeliest_encoding_and_named_as_a_guess(text, encoding):
    section, gap = read("a.txt", text.encode(encoding))
    assert section.text == text
    assert gap.reason.startswith("Its encoding was guessed")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "iso-2022-jp"])
def test_an_encoding_that_shows_itself_is_no_guess(encoding):
    [section] = read("a.txt", "会議は明日です".encode(encoding))
    assert section.text == "会議は明日です"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.eml", "Subject: 發票\nContent-Type: text/plain; charset=utf-8\n\nHello".encode("big5")),
        ("a.vcf", b"BEGIN:VCARD\nFN;ENCODING=QUOTED-PRINTABLE:=B5o=B2=BC\nEND:VCARD"),
    ],
)
def test_a_guess_for_one_header_or_value_is_named(name, data):
    _, gap = read(name, data)
    assert "Its encoding was guessed" in gap.reason


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("雙擊間距", "big5"), ("[ΕΝΤΟΛΗ]", "cp1253"), ("מסמך טקסט מועשר", "cp1255"), ("ログをクリアします", "euc-jp")],
)
def test_text_that_is_easily_misread_is_reported(text, encoding):
    _, gap = read("a.txt", text.encode(encoding))
    assert gap.reason.startswith("Its encoding was guessed")


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((f"a.{ending}", "{}") for ending in ("txt", "md", "csv", "json", "html")),
        ("a.vcf", "BEGIN:VCARD\nFN:{}\nEND:VCARD"),
        ("a.ics", "BEGIN:VCALENDAR\nBEGIN:VEVENT\nSUMMARY:{}\nEND:VEVENT\nEND:VCALENDAR"),
        ("a.eml", "Subject: a\n\n{}"),
        ("a.eml", "Content-Type: text/plain; charset=unknown\n\n{}"),
    ],
)
def test_each_kind_of_file_names_a_guessed_encoding(name, form):
    [section, gap] = read(name, form.format("금요일 오후에 회의실에서 예산을 논의합니다").encode("cp949"))
    assert "예산을" in section.text
    assert "guessed to be cp949" in gap.reason and "Save the file as UTF-8" in gap.reason


@pytest.mark.parametrize("saved", ["big5", "utf-8", "utf-16"])
def test_a_page_is_read_in_its_charset_unless_it_was_saved_again_as_unicode(saved):
    [section] = read("a.html", '<meta charset="Big5"><p>發票'.encode(saved))
    assert section.text.strip() == "發票"


@pytest.mark.parametrize(("scale", "is_reported"), [(1, True), (0.1, False)], ids=["scan", "logo"])
def test_a_scanners_stamp_does_not_hide_that_a_page_is_scanned(scale, is_reported):
    writer = PdfWriter(clone_from=FILES / "scan.pdf")
    page = writer.pages[0]
    page.add_transformation((scale, 0, 0, scale, 0, 0))
    writer.add_annotation(page, FreeText(text="Scanned with a phone", rect=(0, 0, 200, 20)))
    writer.write(saved := io.BytesIO())
    section, *gaps = read("a.pdf", saved.getvalue())
    assert "with a phone" in section.text
    assert ["may be scanned" in gap.reason for gap in gaps] == ([True] if is_reported else [])


def test_an_equation_that_is_left_out_is_reported():
    math = b"http://schemas.openxmlformats.org/officeDocument/2006/math"
    equation = b'<m:oMath xmlns:m="%b"><m:r><m:t>x=1</m:t></m:r></m:oMath></w:p>' % math
    *sections, gap = read(
        "a.docx", edited("lease.docx", "word/document.xml", lambda xml: xml.replace(b"</w:p>", equation, 1))
    )
    assert sections == read("a.docx", (FILES / "lease.docx").read_bytes())
    assert "equations are not read" in gap.reason


def test_a_log_that_was_cut_inside_a_character_keeps_the_rest():
    assert decode("服务启动完成，开始监听端口".encode()[:-1]).startswith("服务启动完成")
