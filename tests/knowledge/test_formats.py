"""Each kind of file gives the same sections however it was saved."""

from email.message import EmailMessage

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolbus.knowledge import formats
from toolbus.knowledge.formats import Gap, Section
from toolbus.knowledge.formats.sections import MAX_PASSAGE

MARKDOWN = """\
---
tags: trip
---
Plans
=====
Soon.
## Learn C#
```sh
# not a heading
```
## 杭州 ##
西湖
"""
CALENDAR = """\
BEGIN:VCALENDAR
BEGIN:VTIMEZONE
BEGIN:STANDARD
DTSTART:19700101T000000
END:STANDARD
END:VTIMEZONE
BEGIN:VEVENT
DTSTART;TZID=Asia/Shanghai:20270305T093000
DTEND:20270305T023000Z
SUMMARY:项目评审\\, round 2
ATTENDEE;ROLE=CHAIR;CN="Li: QA":mailto:li@example.com
DESCRIPTION:Bring the bud
 get.\\nRoom 4
BEGIN:VALARM
DESCRIPTION:Reminder
END:VALARM
END:VEVENT
BEGIN:VTODO
SUMMARY:Pay rent
DUE;VALUE=DATE:20270401
END:VTODO
END:VCALENDAR
"""
MAIL = """\
From: =?gb2312?B?1cXI/Q==?= <zhang@example.com>
To: broken <@>, "
Subject: 发票
Date: Fri, 05 Mar 2027 09:30:00 +0800

发票在这里。
"""
SEPARATOR = "From zhang@example.com Fri Mar  5 09:30:00 2027\n"
LETTER = Section(
    "发票",
    'Subject: 发票\nFrom: 张三 <zhang@example.com>\nTo: broken <@>, "\nDate: 2027-03-05 09:30:00+08:00\n\n'
    "发票在这里。\n\n",
)
EVENT = """\
Event: 项目评审, round 2
Starts: 2027-03-05 09:30 (Asia/Shanghai)
Ends: 2027-03-05 02:30 UTC
Attendee: li@example.com (Li: QA)
Description: Bring the budget.
Room 4

"""
SAMPLES = {
    ".txt": ("one\n二\n", [Section("", "one\n二\n", 1)]),
    ".md": (
        MARKDOWN,
        [
            Section("", "---\ntags: trip\n---\n", 1),
            Section("Plans", "Plans\n=====\nSoon.\n", 4),
            Section("Plans > Learn C#", "## Learn C#\n```sh\n# not a heading\n```\n", 7),
            Section("Plans > 杭州", "## 杭州 ##\n西湖\n", 11),
        ],
    ),
    ".ics": (
        CALENDAR,
        [Section("项目评审, round 2", EVENT), Section("Pay rent", "Task: Pay rent\nDue: 2027-04-01\n\n")],
    ),
    ".eml": (MAIL, [LETTER]),
    ".mbox": (
        f"{SEPARATOR}{MAIL}\n{SEPARATOR}Subject: Hi\n\n>From here\nFrom there\n",
        [LETTER, Section("Hi", "Subject: Hi\n\nFrom here\nFrom there\n\n")],
    ),
}


def read(kind, data):
    items = formats.read(f"file{kind}", data)
    return [item if isinstance(item, Gap) else item._replace(event=None) for item in items]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "gbk"])
@pytest.mark.parametrize("kind", SAMPLES)
def test_a_file_reads_the_same_however_it_was_saved(kind, encoding, newline):
    text, sections = SAMPLES[kind]
    found = read(kind, text.replace("\n", newline).encode(encoding))
    guesses = [each for each in found if "guessed to be gb18030" in getattr(each, "reason", "")]
    assert [each for each in found if each not in guesses] == sections
    assert bool(guesses) == (encoding == "gbk")


def test_a_calendar_line_folded_inside_a_character():
    assert read(".ics", CALENDAR.encode().replace(b"\xe8\xaf", b"\xe8\r\n \xaf"))[0].title == "项目评审, round 2"


@pytest.mark.parametrize(("text", "cause"), [("Dear diary", "not a calendar"), (CALENDAR[:200], "in the middle")])
def test_a_broken_calendar_names_the_cause(text, cause):
    assert cause in read(".ics", text.encode())[-1].reason


def test_a_message_named_as_a_mailbox_names_the_cause():
    assert "not a mailbox" in read(".mbox", MAIL.encode())[0].reason


@pytest.mark.parametrize("separator", ["From \n", "From - \n", "From 17@xxx Fri Mar 05 09:30:00 +0000 2027\n"])
def test_each_program_s_mailbox(separator):
    assert read(".mbox", f"{SEPARATOR}{MAIL}\n{separator}{MAIL}".encode()) == [LETTER, LETTER]


@pytest.mark.parametrize("header", ["Subject: =?utf-7?q?+2AA-?=", "Content-Type: text/plain; name*"])
def test_a_malformed_message_is_kept_as_it_is_and_costs_no_other(header):
    broken = f"{header}\n\nHello\n"
    assert read(".mbox", f"{SEPARATOR}{broken}{SEPARATOR}{MAIL}".encode()) == [Section("", broken), LETTER]


def test_half_a_surrogate_pair_in_a_message_never_reaches_the_index():
    [section] = read(".eml", b"Content-Type: text/plain; charset=utf-7\n\nHello +2AA-")
    assert next(section.passages()).text == "Hello ?\n\n"


def test_a_terminal_s_colours_are_not_text():
    assert read(".txt", b"\x1b[1;32mPassed\x1b[0m")[0].text == "Passed"


def test_a_megabyte_of_unclosed_tags_is_read():
    assert read(".eml", b"Content-Type: text/html\n\n" + b"<a " * 300_000 + b"<p>end")[0].text == "end\n\n"


def test_html_mail_with_attachments():
    mail, forwarded = EmailMessage(), EmailMessage()
    forwarded.set_content("The original.")
    mail.set_content("<style>p {}</style><p>Fish &amp; <b>ch</b>ips</p>at\nnoon<script>x</script>", subtype="html")
    mail.add_attachment("Noodles", filename="菜单.txt")
    mail.add_attachment(forwarded)
    assert read(".eml", bytes(mail)) == [
        Section("", "Attachments: 菜单.txt\n\nFish & chips\nat noon\n\n"),
        Section("菜单.txt", "Noodles\n", location="attachment 菜单.txt"),
        Section("unnamed.eml", "The original.\n\n", location="attachment unnamed.eml"),
    ]


@pytest.mark.parametrize(("declared", "actual"), [("gb2312", "gbk"), ("big5", "big5"), ("unknown-8bit", "utf-8")])
def test_mail_is_read_in_its_charset(declared, actual):
    assert read(".eml", f"Content-Type: text/plain; charset={declared}\n\n會議".encode(actual))[0].text == "會議\n\n"


PIECES = ["\n", "\n\n", "# ", "## a", "```", "---", "===", "word ", "句子。", "x" * 700]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=40).map("".join))
def test_passages_are_bounded_know_their_line_and_lose_nothing(text):
    seen = ""
    for section in read(".md", text.encode()):
        for passage in section.passages():
            assert 0 < len(passage.text) <= MAX_PASSAGE and passage.line == seen.count("\n") + 1
            seen += passage.text
    assert seen == text
