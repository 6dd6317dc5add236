"""Text as the terms that searches compare, for English, Chinese and identifiers.

Words are stemmed. Chinese has no spaces, so each character and each pair of neighbours is a term, which needs no
dictionary. A term holds only letters and digits.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import chain, filterfalse
from operator import add

import snowballstemmer  # Pure Python, and hands over to PyStemmer where that is installed.

_IDEOGRAPHS = "\u3041-\u3096\u30a1-\u30fa\u30fc\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7a3\U00020000-\U0002ebe0"
_RUN = re.compile(f"([{_IDEOGRAPHS}]+)|([^\\W_{_IDEOGRAPHS}]{{1,64}})")
# The seams of getHTTPStatus and utf8Text. "IDs" has none.
_SEAM = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|(?<=[A-Za-z]{3})(?=[0-9])")
_ACCENT = re.compile("[\u0300-\u036f]")
_STOP_WORDS = """
    a about after also am an and any are as at be been being but by can could d did do does for from had has have he
    hello help her here hey hi him his how i if in into is it its just kindly let like ll m me might must my need of on
    or our please re s shall she should so some t than thank thanks that the their them then there these they this those
    to us ve very want was we were what when where which while who whom why will with would you your
    的 了 和 是 在 我 你 他 她 它 们 请 帮 想 吗 呢 吧 啊 把 这 那 个 一 与 及 或 并 有 要 能 给 些 么
    我们 我想 我的 帮我 请帮 给我 一下 一个 一些 可以 需要 我需 想要 什么 这个 那个 能否 请问 你能 能帮 谢谢
"""
_REMEMBERED = 2**16


def tokens(text: str) -> list[str]:
    """Every term of a text."""
    return _ALL.cut(text)


def keywords(text: str) -> list[str]:
    """The terms that say what a text is about: all but the likes of "the" and "请"."""
    return _TELLING.cut(text)


def is_ideographic(term: str) -> bool:
    found = _RUN.match(term)
    return bool(found and found[1])


class _Cutter(dict[str, Sequence[str]]):
    """The terms of each stretch of text between spaces. Most are words that recur, so short ones are remembered."""

    def __init__(self, stop: Iterable[str]) -> None:
        self._is_stop = frozenset(stop).__contains__

    def cut(self, text: str) -> list[str]:
        return list(chain.from_iterable(map(self.__getitem__, text.split())))

    def __missing__(self, stretch: str) -> Sequence[str]:
        terms: list[str] = []
        for characters, word in _RUN.findall(unicodedata.normalize("NFKC", stretch)):
            if word:
                terms += self._stems(word) if word == stretch else self[word]
            else:
                terms += filterfalse(self._is_stop, chain(characters, map(add, characters, characters[1:])))
        if len(terms) <= 4 and len(stretch) <= 64:
            if len(self) >= _REMEMBERED:
                self.clear()
            self[stretch] = tuple(terms)
        return terms

    def _stems(self, word: str) -> list[str]:
        """The parts of a word, and the whole, since "YouTube" is also typed "youtube"."""
        word = _ACCENT.sub("", unicodedata.normalize("NFD", word))
        spellings = dict.fromkeys(part.casefold() for part in (*_SEAM.split(word), word))
        # A stemmer keeps state, so threads cannot share one.
        return list(snowballstemmer.stemmer("english").stemWords(list(filterfalse(self._is_stop, spellings))))


_ALL, _TELLING = _Cutter(()), _Cutter(_STOP_WORDS.split())
