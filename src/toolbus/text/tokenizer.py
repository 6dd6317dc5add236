"""Splitting text into search terms, for English, Chinese and identifiers.

Words are stemmed. Chinese has no spaces, so each character and each pair of neighbours is a term, which needs no
dictionary. A term holds only letters and digits.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import chain, filterfalse
from operator import add

try:
    from Stemmer import Stemmer
except ImportError:  # The portable profile has the same stemmers in pure Python.
    from snowballstemmer import stemmer as Stemmer

_IDEOGRAPHS = "\u3041-\u3096\u30a1-\u30fa\u30fc\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7a3\U00020000-\U0002ebe0"
_RUN = re.compile(f"([{_IDEOGRAPHS}]+)|([^\\W_{_IDEOGRAPHS}]{{1,64}})")
# The word boundaries inside getHTTPStatus and utf8Text. "IDs" has none.
_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|(?<=[A-Za-z]{3})(?=[0-9])")
_ACCENT = re.compile("[\u0300-\u036f]")
_STOP_WORDS = """
    a about after also am an and any are as at be been being but by can could d did do does for from had has have he
    hello help her here hey hi him his how i if in into is it its just kindly let like ll m me might must my need of on
    or our please re s shall she should so some t than thank thanks that the their them then there these they this those
    to us ve very want was we were what when where which while who whom why will with would you your
    的 了 和 是 在 我 你 他 她 它 们 请 帮 想 吗 呢 吧 啊 把 这 那 个 一 与 及 或 并 有 要 能 给 些 么
    我们 我想 我的 帮我 请帮 给我 一下 一个 一些 可以 需要 我需 想要 什么 这个 那个 能否 请问 你能 能帮 谢谢
"""
_CACHE_SIZE = 2**16


def tokens(text: str) -> list[str]:
    """Return every term of a text."""
    return _WITH_STOP_WORDS.tokenize(text)


def keywords(text: str) -> list[str]:
    """Return the terms of a text, without stop words such as "the" and "请"."""
    return _WITHOUT_STOP_WORDS.tokenize(text)


def is_ideographic(term: str) -> bool:
    found = _RUN.match(term)
    return bool(found and found[1])


class _Tokenizer(dict[str, Sequence[str]]):
    """Maps each chunk of text between spaces to its terms. Most chunks are common words, so short ones are cached."""

    def __init__(self, stop: Iterable[str]) -> None:
        self._is_stop = frozenset(stop).__contains__

    def tokenize(self, text: str) -> list[str]:
        return list(chain.from_iterable(map(self.__getitem__, text.split())))

    def __missing__(self, chunk: str) -> Sequence[str]:
        terms: list[str] = []
        for characters, word in _RUN.findall(unicodedata.normalize("NFKC", chunk)):
            if word:
                terms += self._stems(word) if word == chunk else self[word]
            else:
                terms += filterfalse(self._is_stop, chain(characters, map(add, characters, characters[1:])))
        if len(terms) <= 4 and len(chunk) <= 64:
            if len(self) >= _CACHE_SIZE:
                self.clear()
            self[chunk] = tuple(terms)
        return terms

    def _stems(self, word: str) -> list[str]:
        """Stem each part of a word and also the whole word, because "YouTube" is also typed "youtube"."""
        word = _ACCENT.sub("", unicodedata.normalize("NFD", word))
        spellings = dict.fromkeys(part.casefold() for part in (*_WORD_BOUNDARY.split(word), word))
        # A stemmer keeps state, so threads cannot share one.
        return list(Stemmer("english").stemWords(list(filterfalse(self._is_stop, spellings))))


_WITH_STOP_WORDS = _Tokenizer(())
_WITHOUT_STOP_WORDS = _Tokenizer(_STOP_WORDS.split())
