"""Scores of answers against their references, in per cent."""

import re
from collections.abc import Callable, Sequence

Graded = Sequence[tuple[str, Sequence[str]]]  # each answer with its references

PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
NUMBERS = {word: str(n) for n, word in enumerate("zero one two three four five six seven eight nine ten".split())}  # noqa: SIM905
# The VQA benchmark restores these when one apostrophe is missing. Its oddities are kept, so that scores compare.
_CONTRACTED = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "n't've": "could had might should would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it someone something there they where who you",
    "'d've": "he it she somebody someone something there they we who you y'all",
    "'ll": "how it somebody someone something they what who why you y'all",
    "'re": "there they what why you",
    "'s": "he how somebody someone that there what when where who why",
    "": "ma'am o'clock 'ow's'at 'twas y'all",
}
WORDS = {
    word[: gap.start()] + word[gap.end() :]: word
    for ending, stems in _CONTRACTED.items()
    for word in (stem + ending for stem in stems.split())
    for gap in re.finditer("'", word)
} | {"somebody'd": "somebodyd", "none": "0", **NUMBERS}


def vqa_form(text: str) -> str:
    """An answer as the VQA benchmark, and Megatron after it, compare them."""
    plain, grouped = text, re.search(r"\d,\d", text)
    for mark in PUNCTUATION:
        plain = plain.replace(mark, "" if grouped or f"{mark} " in text or f" {mark}" in text else " ")
    words = re.sub(r"\.(?!\d)", "", plain).lower().split()
    return " ".join(WORDS.get(word, word) for word in words if word not in ("a", "an", "the"))


def textvqa_form(text: str) -> str:
    """TextVQA's own scorer first drops commas and question marks, and parts 's from its word."""
    text = text.lower().replace(",", "").replace("?", "").replace("'s", " 's")
    return vqa_form(re.sub(r"[\n\t]", " ", text).strip())


def vqa_official(graded: Graded) -> float:
    """An answer is right if three people gave it; this is averaged over leaving each person out."""
    total = 0.0
    for answer, references in graded:
        agree = [textvqa_form(reference) == textvqa_form(answer) for reference in references]
        total += sum(min(1, (sum(agree) - left_out) / 3) for left_out in agree) / len(agree)
    return 100 * total / len(graded)


def vqa_megatron(graded: Graded) -> float:
    """The same with nobody left out, which scores higher."""
    agreeing = [list(map(vqa_form, references)).count(vqa_form(answer)) for answer, references in graded]
    return 100 * sum(min(1, count / 3) for count in agreeing) / len(graded)


def exact_match(graded: Graded) -> float:
    """The share of answers that equal a reference, but for case, spacing and a final full stop."""

    def form(text: str) -> list[str]:
        return text.strip().removesuffix(".").casefold().split()

    return 100 * sum(form(answer) in map(form, references) for answer, references in graded) / len(graded)


def edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    row = list(range(len(second) + 1))
    for i, word in enumerate(first, 1):
        above, row = row, [i]
        for j, other in enumerate(second):
            row.append(min(above[j] + (word != other), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def word_error_rate(graded: Graded) -> float:
    """All the words to change, add or drop, over all the words of each first reference, without case or punctuation."""

    def words(text: str) -> list[str]:
        plain = text.replace("\u2019", "'").casefold()
        return re.sub(r"[!-&(-/:-@\[-`{-~\u2010-\u2027¡¿«»。、]|\B'|'\B", " ", plain).split()

    pairs = [(words(answer), words(references[0])) for answer, references in graded]
    return 100 * sum(edit_distance(*pair) for pair in pairs) / max(1, sum(len(right) for _, right in pairs))


# For each choice in answers.scores, what is reported.
SCORES: dict[str, dict[str, Callable[[Graded], float]]] = {
    "exact_match": {"exact_match": exact_match},
    "vqa": {"vqa_official": vqa_official, "vqa_megatron": vqa_megatron},
    "wer": {"wer": word_error_rate},
}


def as_error(name: str, value: float) -> float:
    """A score as a number of which less is better. Applied again, it gives the score back."""
    return value if name == "wer" else 100 - value
