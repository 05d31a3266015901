"""Splitting a text in any script into tokens, and telling a typo from another word."""

from __future__ import annotations

import functools
import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from nbtoolkit.data.chat.row_kinds import UNSPACED_SCRIPTS

Tokens = tuple[str, ...]
"""Words, numbers and symbols in lower case. In a script without spaces, each character is a token."""

FILLERS = frozenset(
    "a an the just please pls plz kindly thanks thank thx hi hello hey ok okay um asap "  # noqa: SIM905
    "bitte danke hallo merci bonjour svp gracias hola obrigado obrigada grazie ciao пожалуйста спасибо "
    "请 請 谢 謝 吗 嗎 呢 吧 啊 呀 了 的".split()
)
"""Adding or dropping one of these does not change what a prompt asks."""
_NEGATIONS = frozenset(
    "no not never none nor without cannot cant dont doesnt didnt isnt arent wasnt werent hasnt havent wont "  # noqa: SIM905
    "wouldnt couldnt shouldnt nicht nie kein keine ohne ne pas jamais sans non nunca sin não niet не нет без "
    "不 没 沒 无 無 未 别 別 非 안 못 नहीं != :( :-(".split()
)
_NUMBER_WORDS = frozenset(
    "zero one two three four five six seven eight nine ten eleven twelve twenty thirty hundred thousand million "  # noqa: SIM905
    "零 二 两 兩 三 四 五 六 七 八 九 十 百 千 万 萬 亿 億".split()
)
# Unicode counts these as punctuation, but they carry meaning, as in "C#" or "5%".
_OPERATORS = "*/%#&@"
_LONGEST_WORD = 30
_KNOWN_WORD_TEXTS = 3
_SHORT_KNOWN_WORD_TEXTS = 20
_TIMES_AS_COMMON = 20


def tokens_of(text: str) -> Tokens:
    """The tokens of a text, without its spacing and punctuation. A text of punctuation alone is one token."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    invisible, token = _patterns()
    return tuple(token.findall(invisible.sub("", folded))) or tuple(folded.split())


def key_of(tokens: Iterable[str]) -> str:
    """A string that texts share if they differ only in case, spacing and punctuation. "1 2" is not "12"."""
    return "".join(f"{token} " if token[0].isdigit() else token for token in tokens)


def is_decisive(token: str) -> bool:
    """Whether this token alone can turn a text into another: a number, an operator or a negation."""
    if token in _NEGATIONS or token in _NUMBER_WORDS:
        return True
    return token[0] in f"-{_OPERATORS}" or unicodedata.category(token[0]) in ("Nd", "Sm", "Sc")


def is_slip(first: str, second: str) -> bool:
    """Whether two neighbouring letters are swapped, or one is doubled. That seldom makes another word."""
    shorter, longer = sorted((first, second), key=len)
    at = _first_difference(shorter, longer)
    if len(longer) < 3 or shorter == longer:
        return False
    if len(shorter) == len(longer):
        return shorter == longer[:at] + longer[at : at + 2][::-1] + longer[at + 2 :]
    return at > 0 and longer[at] == longer[at - 1] and shorter[at:] == longer[at + 1 :]


def is_one_edit(first: str, second: str) -> bool:
    """Whether one letter is added, dropped or replaced, or two neighbours are swapped."""
    shorter, longer = sorted((first, second), key=len)
    at = _first_difference(shorter, longer)
    rest = shorter[at + 1 :] if len(shorter) == len(longer) else shorter[at:]
    return shorter != longer and (rest == longer[at + 1 :] or is_slip(shorter, longer))


def neighbours(words: Iterable[str], among: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each of `words` with each of `among` that is one edit from it. Such two are equal after dropping a letter."""
    by_remainder = defaultdict(list)
    for other in among:
        for remainder in _remainders(other):
            by_remainder[remainder].append(other)
    for word in words:
        near = itertools.chain.from_iterable(by_remainder.get(remainder, ()) for remainder in _remainders(word))
        yield from ((word, other) for other in dict.fromkeys(near) if is_one_edit(word, other))


def corrections(counts: Counter[str]) -> dict[str, str]:
    """Each likely typo with its word, by how many texts have each. A typo is rare, and one edit from a common one."""
    words = [word for word, _ in counts.most_common() if len(word) <= _LONGEST_WORD and not word[0].isdigit()]
    # Most short words have another real word as a neighbour, so they need more evidence.
    least = {word: _KNOWN_WORD_TEXTS if len(word) > 4 else _SHORT_KNOWN_WORD_TEXTS for word in words if len(word) > 2}
    known = [word for word in least if counts[word] >= least[word]]
    corrected: dict[str, str] = {}
    for typo, word in neighbours((word for word in words if len(word) > 1 and not is_decisive(word)), known):
        is_rare = counts[typo] == 1 or counts[typo] * _TIMES_AS_COMMON <= counts[word]
        keeps_meaning = not is_decisive(word) or is_slip(typo, word)  # "now" is no typo of "not".
        if is_rare and keeps_meaning and counts[word] > counts[corrected.get(typo, "")]:
            corrected[typo] = word
    return corrected


def _first_difference(shorter: str, longer: str) -> int:
    return next((at for at, letter in enumerate(shorter) if letter != longer[at]), len(shorter))


def _remainders(word: str) -> list[str]:
    return [word, *(word[:at] + word[at + 1 :] for at in range(len(word)))]


@functools.cache
def _patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    r"""The pattern of what is dropped within a word, and that of a token. `\w` alone would split words at accents."""
    by_category = defaultdict(list)
    for character in map(chr, range(0x10000)):
        category = unicodedata.category(character)
        by_category[category if category == "Cf" else category[0]].append(re.escape(character))
    punctuation, symbols, invisible = ("".join(by_category[category]) for category in ("P", "S", "Cf"))
    unspaced = "".join(script.pattern[1:-1] for script, _ in UNSPACED_SCRIPTS)
    single = f"{unspaced}{symbols}\U0001f000-\U0001faff{_OPERATORS}"
    number = r"\d+(?:[.,:]\d+)*"
    minus = r"-(?=\s*\d)|(?<=\b\w)-(?!\w)"  # As in "5 - 3" or the grade "a-".
    token = rf"{number}|{minus}|!=|:-?\((?!\S)|[^\s\d{punctuation}{single}]+|(?!\u30fb)[{single}]"
    return re.compile(f"['`\u2019\ufe0f{invisible}]"), re.compile(token)
