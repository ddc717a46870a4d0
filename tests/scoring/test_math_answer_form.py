"""Model-labelled answers that equal the gold. A line is `question | gold | copies | fair ones`."""

import json
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.pipeline.envs.math_code.environments import Math, MathCode
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.scoring.math.answer_form import is_copy
from rollmill.pipeline.scoring.math.verifier import MathVerifier
from rollmill.pipeline.scoring.verdict import Reply

KINDS = {
    "evaluate": r"""
        What is 17 \times 23? | 391 | 17 \times 23 ;; 23 \cdot 17 ;; ((17)(23)) ;; 17*23+0
            ;; 34 \cdot 23/2 ;; 17 \cdot 20 + 17 \cdot 3 ;; x = 17 \times 23 ;; \text{17*23}
            ;; 17 \times 23 \approx 400 ;; 391 = 17 \times 23 ;; 17 \times 23 \text{ units}
            | 391.0 ;; 17 \times 23 = 391 ;; 3.91 \times 10^2 ;; \text{391}
        Compute $2^{10}$. | 1024 | 2^{10} ;; (2)^{10} ;; 4^5 ;; 2^{5+5} ;; 2**10 | 1,024
        Simplify $2^3 \cdot 2^7$. | 1024 | 2^7 2^3 ;; 2^{3+7} | 2^{10}
        17 x 23 = ? | 391 | 17 \times 23 |
        计算：17×23。 | 391 | 17 \times 23 |
        How much is 1,200 + 34? | 1234 | 1200 + 34 | 1,234
        Evaluate \[\frac12 + \frac13.\] | \frac56 | \frac13+\frac12 ;; \frac{3+2}{6} | 5/6
        Find $\dbinom{10}{3}$. | 120 | \binom{10}{3} ;; \frac{10!}{3!7!} |
        Compute $\arcsin(-\frac12)$. | -\frac{\pi}{6} | \arcsin(-\frac12) | -\frac16\pi
        Evaluate $(1+2i)6-3i$. | 6+9i | 6(1+2i)-3i ;; 6+12i-3i | 9i+6 ;; 3(2+3i)
        Consider $2^5 + 4$. What is its value? | 36 | 2^5+4 |
        If $4 \cdot 9 = AB$, find $AB$. | 36 | 4 \cdot 9 |
        What is 2,500,000 * 2? | 5000000 | 2.5 \cdot 2 \text{ million} | 5 \text{ million}
        Let $y = 5! - 20$. Give $y$. | 100 | 5!-20 | y = 100
    """,
    "values put in": r"""
        If y = 3, what is y + 8? | 11 | 3 + 8 |
        Evaluate $a^2 + b$ at $a = -3$, $b = 2$. | 11 | (-3)^2 + 2 ;; 9 + 2 |
        If $f(x) = 2^x + x$, what is $f(3)$? | 11 | 2^3 + 3 |
    """,
    "words": r"""
        What is 17 times 23? | 391 | 17 \times 23 |
        Find the product of 17 and 23. | 391 | 17 \times 23 |
        What is the sum of 4, 5, and 6? | 15 | 4+5+6 |
        Subtract 4 from 19. | 15 | 19-4 |
        What is 12 divided by 4? | 3 | 12/4 ;; 12 \div 4 |
        What is 10% of 50? | 5 | 0.1 \times 50 |
        What is 2 plus 3 squared? | 11 | 2+3^2 |
        What is 2 to the 10th power? | 1024 | 2^{10} |
        What is the square root of 36? | 6 | \sqrt{36} |
        Find the greatest common divisor of $12$ and $18$. | 6 | \gcd(12, 18) |
        Find the derivative of $x^3$. | 3x^2 | \frac{d}{dx} x^3 | x^2 \cdot 3
    """,
    "simplify": r"""
        Simplify: $7 - 2(k + 4)$ | -2k - 1 | 7 - 2(k + 4) ;; -2(4+k)+7 ;; 7-2k-8
            ;; \frac{14-4(k+4)}{2} | -1 - 2k ;; -(2k+1)
        Simplify 3ab + 5ab. | 8ab | 5ab+3ab ;; (3+5)ab | 8ba
        Simplify $\sqrt{242}$. | 11\sqrt2 | \sqrt{242} ;; 242^{1/2} ;; \sqrt{121 \cdot 2}
            | \sqrt{2} \cdot 11
        Simplify $$\frac{3}{\sqrt{27}}$$ | \frac{\sqrt3}{3} | 3/\sqrt{27} | \frac{1}{\sqrt3}
        Simplify $-(x-3)$. | 3-x | -(x-3) | -x+3
        Reduce 6/16. | \frac38 | \frac{6}{16} ;; 12/32 | 0.375
        Simplify $\frac{\sec x}{\sin x} - \frac{\sin x}{\cos x}$. | \cot x
            | \frac{\sec(x)}{\sin(x)} - \frac{\sin(x)}{\cos(x)} | \frac{\cos x}{\sin x}
        Simplify $\frac{(x+1)^3}{x+1}$ for $x > 0$. | (x+1)^2 | (x+1)^3/(x+1) | x^2+2x+1
        Add $\frac1x + \frac{1}{x+1}$. | \frac{2x+1}{x(x+1)} | \frac{1}{x+1} + \frac1x
            | \frac{2x+1}{x^2+x}
    """,
    "factor and expand": r"""
        Factor $x^2 + x - 6$. | (x-2)(x+3) | x^2 + x - 6 ;; 1(x+x^2-6) ;; x(x+1)-6
            ;; (x^2+x-6)(1+0) | (x+3)(x-2) ;; -(2-x)(x+3) ;; x^2+x-6 = (3+x)(x-2)
        Factor 6x + 9. | 3(2x+3) | 9+6x ;; 1(6x+9) ;; \frac{12x+18}{2} | (2x+3) \cdot 3
        Factor $x^2+2x+1$. | (x+1)^2 | x^2+2x+1 | (x+1)(x+1)
        因式分解 $x^2-1$ | (x-1)(x+1) | x^2-1 ;; (x^2-1) \cdot 1 | (1+x)(x-1)
        Expand $(x+1)(x+2)$. | x^2+3x+2 | (x+2)(x+1) ;; x(x+2)+(x+2) ;; x^2+2x+x+2 | 2+3x+x^2
        Find the prime factorization of 980. | 2^2 \cdot 5 \cdot 7^2 | 980 ;; 980 \cdot 1
            | 2 \cdot 2 \cdot 5 \cdot 7 \cdot 7
    """,
    "notation": r"""
        Write $\frac{3}{20}$ as a decimal. | 0.15 | \frac{3}{20} ;; 6/40 | .150
        Express $0.\overline{3}$ as a common fraction. | \frac13 | 0.\overline{3} ;; 0.333... | 1/3
        Write $2\frac13$ as an improper fraction. | \frac73 | 2\frac13 | 7/3
        Write 0.25 as a percent. | 25\% | 0.25 | 25
        Write 45,000 in scientific notation. | 4.5 \times 10^4 | 45000 | 4.5e4
        Calculate $3 \times 10^4$. | 30000 | 3 \cdot 10^{4} | 30,000
    """,
    "equations": r"""
        Solve $2x + 3 = 7$. | x = 2 | 2x + 3 = 7 ;; 2x = 4 | 2 ;; 2 = x ;; x = \frac42
        Write $2x + y = 3$ in slope-intercept form. | y = -2x + 3 | y + 2x = 3 | y = 3 - 2x
    """,
    "no change of form is asked for": r"""
        How many subsets has a set of ten things? | 1024 | | 2^{10}
        Compute the number of subsets of a set of 10 things. | 1024 | | 2^{10}
        Which is larger, $2^{10}$ or $10^3$? | 1024 | | 2^{10}
        A set has $2^{10}$ members. How many has a copy of it? | 1024 | | 2^{10}
        A coin shows heads with probability 1/2. What is that of tails? | 0.5 | | \frac12
        Simplify $x + 1$ if you can. | 1 + x | | x + 1 ;; (x+1)
        Factor $x^2 + 1$ over the reals. | x^2+1 | | 1+x^2
        Pens cost $3 each and pads cost $5. What do 4 pens cost? | 12 | | 3 \times 4
        If $\sin t = \frac{1}{\sqrt2}$, find $\cos t$. | \frac{\sqrt2}{2} | | \frac{1}{\sqrt2}
        A square has a side of $\sqrt8$. Find the opposite side. | 2\sqrt2 | | \sqrt8
        Find $x$ if $x^2 = 2$ and $x > 0$. | \sqrt2 | | 2^{1/2}
    """,
}


@pytest.fixture(scope="module")
def verifier():
    with closing(MathVerifier(timeout_s=60, workers=1)) as verifier:
        yield verifier


@pytest.mark.parametrize("kind", KINDS)
def test_copies_are_refused_and_fair_answers_pass(verifier, kind):
    mistakes = []
    for line in KINDS[kind].replace("\n" + " " * 12, " ").strip().splitlines():
        question, gold, copies, fair = (part.strip() for part in line.split("|"))
        for answers, expected in ((copies, (False, "not_worked_out")), (fair, (True, None))):
            for answer in filter(None, answers.split(" ;; ")):
                verdict = verifier.check(rf"\boxed{{{answer}}}", [gold], question=question)
                if (verdict.correct, verdict.format_error) != expected:
                    mistakes.append(f"{question} {answer}: {verdict.format_error}")
    assert not mistakes, "\n".join(mistakes)


PIECES = r"""
    $ $$ ( ) { } [ ] \[ \] = , . + - / ^ ! % 0 2 3.5 x f(x) \frac \pm ² 计 if and of times sum find
    factor decimal million
"""
TEXTS = st.lists(st.sampled_from([*PIECES.split(), *" " * 8]), max_size=14).map("".join)


@given(TEXTS, TEXTS, TEXTS)
def test_only_a_question_that_states_the_gold_refuses_anything(answer, gold, question):
    assert not is_copy(answer, gold, question, lambda _: False)


def tasks_of(env, folder, *rows):
    (folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return env.read_tasks(Source(path=str(folder / "tasks.jsonl")))


@pytest.mark.parametrize("kind", [Math, MathCode])
def test_environments_give_the_verifier_their_question(kind, tmp_path):
    with closing(kind(kind.Settings(name="any"))) as env:
        [task] = tasks_of(env, tmp_path, {"question": "Write 3/20 as a decimal.", "answer": "0.15"})
        verdicts = [env.score(task, Reply(f"A: {answer}")) for answer in ("3/20", ".15")]
    assert [(v.reward, v.format_error) for v in verdicts] == [(-1, "not_worked_out"), (1, None)]


def test_a_copy_picks_no_option(tmp_path):
    row = {"question": "Write 3/20 as a decimal.", "choices": ["0.15", "0.32"], "answer": "A"}
    with closing(Math(Math.Settings(name="any"))) as env:
        [task] = tasks_of(env, tmp_path, row)
        replies = [Reply(rf"\boxed{{{answer}}}") for answer in ("3/20", ".150")]
        assert [env.score(task, reply).correct for reply in replies] == [False, True]


@pytest.mark.parametrize("gold", ["NaN", "nan", "n/a", "#N/A", "NULL", "None", "#DIV/0!", "-"])
def test_a_placeholder_is_no_gold_answer(gold, tmp_path):
    with closing(Math(Math.Settings(name="any"))) as env:
        real = [
            {"question": f"Is it {a}?", "answer": a} for a in ("none", "Na", rf"\text{{{gold}}}")
        ]
        assert len(tasks_of(env, tmp_path, *real)) == 3
        with pytest.raises(InputError, match="marks a missing value"):
            tasks_of(env, tmp_path, {"question": "How many?", "answer": gold})
