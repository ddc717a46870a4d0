"""How many copies of the question pass as answers, and how many fair answers are refused.

    python benchmarks/math_copies.py DATA

DATA holds math500.jsonl, gsm8k-graded.jsonl and math-cases.jsonl. The other questions come from
reasoning-gym and sympy. Only answers that equal the gold are counted.
"""

import argparse
import json
import random
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import reasoning_gym
import sympy

from rollmill.flows.display import TextTable, as_text
from rollmill.pipeline.scoring.math.extraction import final_answer
from rollmill.pipeline.scoring.math.verifier import MathVerifier

DISGUISES = ("@", "((@))", "@+0", "0+(@)", r"1\cdot(@)", r"\frac{2(@)}{2}", "(@)+7-7", "(@)^{1}")
GYM = {
    "basic_arithmetic": r"Calculate (.*)\.",
    "chain_sum": r": (.*) =",
    "products": r": (.*?)\. ",
    "complex_arithmetic": r": (.*)",
    "fraction_simplification": r"fraction (.*) to its",
    "polynomial_multiplication": r": (.*)",
}
EACH = 30


class Problem(NamedTuple):
    question: str
    gold: str
    stated: list[str]
    fair: list[str]


def from_gym() -> Iterator[Problem]:
    for name, pattern in GYM.items():
        for row in reasoning_gym.create_dataset(name, size=EACH, seed=0):
            stated = re.findall(pattern, row["question"])[:1]
            yield Problem(row["question"], row["answer"], stated, [f"{{{row['answer']}}}"])


def from_sympy() -> Iterator[Problem]:
    rng, x = random.Random(0), sympy.Symbol("x")

    def orders(expression: sympy.Expr) -> list[str]:
        return [sympy.latex(expression, order=order) for order in ("lex", "rev-lex")]

    for _ in range(EACH):
        a, b, c, d = rng.sample([n for n in range(-9, 10) if abs(n) > 1], 4)
        product = sympy.factor((a * x + b) * (x + c))
        spread, radicand = sympy.expand(product), a * a * rng.choice((2, 3, 5, 6, 7))
        ratio = (x + b) / (x + d)
        for verb, stated, gold, others in (
            ("Factor", orders(spread), product, []),
            ("Expand", orders(product), spread, []),
            ("Simplify", [f"{a}(x{b:+})-({c}x{d:+})"], (a - c) * x + a * b - d, [sympy.factor]),
            ("Simplify", [rf"\sqrt{{{radicand}}}"], sympy.sqrt(radicand), []),
            ("Rationalize", [rf"\frac{{{a}}}{{\sqrt{{11}}}}"], a / sympy.sqrt(11), []),
            (
                "Simplify",
                [sympy.latex(sympy.expand((x + b) * (x + c)) / sympy.expand((x + d) * (x + c)))],
                ratio,
                [sympy.apart],
            ),
        ):
            fair = [*orders(gold), str(gold), *(sympy.latex(form(gold)) for form in others)]
            yield Problem(f"{verb} ${stated[0]}$.", sympy.latex(gold), stated, fair)


def from_file(path: Path) -> Iterator[Problem]:
    """Each formula of a question that has an operation and is not the gold is tried as a copy."""
    for row in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        question = row.get("question") or row["problem"]
        formulas = map("".join, re.findall(r"\$\$?([^$]+)\$|\\\[(.+?)\\\]", question))
        bare = (formula.strip(" .,") for formula in formulas)
        stated = [f for f in bare if re.search(r"\w.*[-+^]|\\[a-z]", f) and f != row["answer"]]
        answer = final_answer(row.get("completion") or row["solution"])
        fair = [answer, f"{{{answer}}}"] if answer and row.get("expected", True) else []
        yield Problem(question, row["answer"], stated, fair)


def tally(verifier: MathVerifier, problems: Iterator[Problem]) -> list[int]:
    counts = [0, 0, 0, 0]
    for question, gold, stated, fair in problems:

        def passes(answer: str, question: str = "", gold: str = gold) -> bool:
            return bool(verifier.check(rf"\boxed{{{answer}}}", [gold], question=question).correct)

        stated = [text for text in stated if text != gold and passes(text)]
        copies = [disguise.replace("@", text) for text in stated for disguise in DISGUISES]
        for at, answers, is_fair in ((0, copies, False), (2, fair, True)):
            for answer in filter(passes, answers):
                counts[at] += 1
                if passes(answer, question) != is_fair:
                    counts[at + 1] += 1
                    print("refused" if is_fair else "passed", answer, "for", repr(question[:100]))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    files = ("math500.jsonl", "gsm8k-graded.jsonl", "math-cases.jsonl")
    sets = {"reasoning-gym": from_gym(), "sympy": from_sympy()}
    sets |= {name: from_file(data / name) for name in files}
    with closing(MathVerifier(workers=1)) as verifier:
        rows = [[name, *map(str, tally(verifier, problems))] for name, problems in sets.items()]
    print(as_text([TextTable(["questions", "copies", "passed", "fair", "refused"], rows)]))


if __name__ == "__main__":
    main()
