"""Model-labelled pairs, by kind. In each line the gold answer comes first.

`==` and `!=` are checked in both directions; `=>` (passes) and `!>` (fails) only as written.
"""

import re

import pytest

from rollmill.pipeline.scoring.math.verifier import MathVerifier

KINDS = {
    "plain numbers": r"""
        5 == 5.0 ;; 5 == +5 ;; 7 == 007 ;; 0.5 == .50 ;; 0 == -0 ;; -4 == −4 ;; 5 != -5
        6 == \text{six} ;; 6 == \mathbf{6} ;; 6 == \textbf{6.} ;; 6 == {6} ;; 6 != 6! ;; 12 != 1 2
        6 != 2 3 ;; 100000000000000000001 != 100000000000000000000.0 ;; 5 == 5^{\text{th}}
        21 == 21st ;; 10^{20}+1 != 10^{20} ;; 1024 == 2^{10} ;; 1024 == 2**10 ;; 120 == 5!
    """,
    "thousands": r"""
        1234567 == 1,234,567 ;; 10080 == 10,\!080 ;; 1000000 == 1\,000\,000 ;; 25000 == 25 000
        1234.5 == \$1,234.50 ;; 2500 == 2{,}500 \text{ people} ;; 1000 == x = 1,000 ;; 123 != 1,23
        1000, 2000 == 2,000, 1,000 ;; (1, 250) == (1,250) ;; 1250 != (1,250) ;; 1234 != 1, 234
        200, 100 => 100,200 ;; 3.5 == 3{,}5 ;; 1.234 != 1,234 ;; \frac{1000}{3} == \frac{1,000}{3}
    """,
    "fractions and mixed numbers": r"""
        \frac12 == 0.5 ;; \frac{2}{4} == 1/2 ;; -\frac{1}{2} == \frac{-1}{2} ;; \tfrac 3 4 == ¾
        \frac{1}{2} != \frac{2}{1} ;; 2.75 == 2\frac{3}{4} ;; -2.5 == -2\frac12 ;; 3.5 == 3 1/2
        3.5 == 3½ ;; 1.5 != 3\frac{1}{2} ;; \frac{31}{2} != 3 1/2 ;; 6 == 2(3) ;; 5 != 2(3)
        \frac{\pi}{2} == \frac\pi2 ;; \frac{1}{6} == \frac{\frac{1}{2}}{3}
        \frac{1}{0} != \frac{2}{0}
        \frac{3\pi}{2} == 3\frac{\pi}{2} ;; 1 != \frac{0}{0} ;; \frac{4}{3} == 1 \dfrac{1}{3}
    """,
    "factors side by side": r"""
        6 == (2)(3) ;; 6 == [2]3 ;; \frac16 == 1/2(3) ;; 3 == 2(1.5) ;; 3 == 2.0(1.5) ;; 2 == 2e^{0}
        3 != 2e^{0} ;; 3 == e^{0}(3) ;; 30 == \binom52\binom31 ;; 13 != \binom52\binom31
        \frac23 == \frac42\frac13 ;; 3 == \log_{2}(8) ;; 6 == 2\sqrt[3]{27} ;; 36 == (2(3))^2
        6 == 3\begin{vmatrix}1&1\\0&2\end{vmatrix} ;; 6 == \begin{vmatrix}1&1\\0&2\end{vmatrix}3
    """,
    "decimals in expressions": r"""
        \sqrt{x} == x^0.5 ;; \frac{3x}{10} == 0.1x+0.2x ;; 0.1x != 0.1000000000000000000001x
        -3 == \log_{0.5} 8 ;; -0.5 == \sqrt[3]{-0.125} ;; 2000x == 2E3x ;; \frac{x}{40} == 2.5\% x
        f(0.5) == f(0.50) ;; f(2.0) == f(2) ;; f(0.5) != 0.5f ;; f^{-1}(0.5) == f^{-1}(.50)
    """,
    "near misses": r"""
        \frac13 != 0.33 ;; \frac13 != 0.3333 ;; \frac13 == 0.333333 ;; \frac23 != 0.666666
        \frac23 == 0.6666667 ;; \pi != 3.14 ;; \pi == 3.14159265 ;; \pi != \frac{22}{7}
        \sqrt2 != 1.414 ;; \sqrt2 != 1.414215 ;; 0.1234567 != 0.1234568 ;; 1 != 0.9999999
        0 != 0.0000001 ;; 0 != 10^{-30} ;; 2^{-100} != 2^{-101} ;; e^{-200} != e^{-201}
        \frac{1}{3000000} != 0.0000003 ;; 10^{50}+\sqrt2 != 10^{50}+\sqrt3 ;; 2.5 != 2.50001
        \frac13 == 0.\overline{3} ;; \frac16 == 0.1\overline{6} ;; \frac13 == 0.333\ldots
        \sqrt{2^{2025}} != \sqrt{2^{2025}+1} ;; \pi^{-500} != \pi^{-501}
        0.3 != 0.\overline{3} ;; 0.3 == 0.1+0.2 ;; \frac13 => \frac13 \approx 0.33
        \frac{1}{2000!} != \frac{1}{2001!} ;; \frac{x}{10^{40}} != \frac{x}{10^{41}}
    """,
    "scientific notation": r"""
        45000 == 4.5 \times 10^4 ;; 0.002 == 2e-3 ;; 0.002 == 2 × 10⁻³ ;; 3000 == 3 x 10^3
        3 \cdot 10^{-9} != 4 \cdot 10^{-9} ;; 6.02\times10^{23} != 6.02\times10^{22}
        0.01 == 10^-2 ;; 4.2e-12 == 4.2 \times 10^{-12} ;; 1.5e8 == 1.5 \cdot 10^8 ;; 1e-30 != 0
        4.2e-12 != 4.3 \times 10^{-12} ;; 4.2e-12 != 4.2e-13 ;; 4.2e-12 == 42E-13 ;; 1e-3 == 10^{-3}
        4e33 => 4 \times 10^{33} \text{ erg/s} ;; 1.00E+05 == 100,000 ;; 2.5e-1 == \frac14
        -1.6e-19 == -1.6 \times 10^{-19} ;; 3e8 \text{ m/s} == 3 \times 10^8 ;; 1e-400 != 1e-401
        5e-7 => 5 \times 10^{-7} m ;; 1e1000 == 10^{1000} ;; 2.5e-3 x == \frac{x}{400}
        (1e-3, 2e3) == (10^{-3}, 2000) ;; 4.2e-12 == 4.2\mathrm{e}{-12} ;; 2e3 != 6e
    """,
    "units": r"""
        12 == 12 \text{ cm} ;; 12 == 12\,\mathrm{cm}^2 ;; 12 == 12cm ;; 12 == 12\text{m}
        12 => 12 m
        12 == 12 \text{ square feet} ;; 9.8 == 9.8 \text{ m/s}^2 ;; 60 == 60 \text{ miles per hour}
        5 \text{ m} == 5 \text{ metres} ;; 5 \text{ cm} != 5 \text{ m} ;; 5 m == 5 \text{ meters}
        5 \text{ cm}^2 != 5 \text{ cm}^3 ;; 5 \text{ cm}^2 == 5 \text{ square centimeters}
        60 mph == 60 \text{ miles per hour} ;; 5 \text{ hours} != 5 \text{ minutes} ;; 2 != 2m
        2 m !> 2 ;; 2 != 2 x ;; 2 != 2abc ;; 8 == 8 \text{ red apples} ;; 5 != 5 \text{ million}
        5000000 == 5 \text{ million dollars} ;; 4\pi == 4\pi \text{ cm}^2 ;; 4 != 4\pi \text{ cm}^2
        -5 == -\$5 ;; 30 == 30° ;; 30^\circ == 30 \text{ degrees}
        30^{\circ} != 30 \text{ radians}
        20 == 20^\circ\text{C} ;; 20°C != 20°F ;; \frac12 == \sin 30^\circ ;; 3 != 3 \text{ squared}
        5 == 5 \text{ more t-shirts} ;; 5 != 5\text{k} ;; 5 == 5\ \text{N} ;; 2 != 2\text{A}
        2 != 2 \text{ thirds} ;; 3 != 3 \text{ hours } 20 \text{ minutes}
        18 == 18 \text{ dollars a day} ;; 9 (marbles) == 9 ;; 9 (marbles) != 8 ;; 5 (m) == 5
        9 (marbles) == 9 \text{ marbles} ;; 5 (cm) != 5 \text{ m} ;; 12 (square feet) == 12
        3/4 (cup) == 0.75 ;; 5 ($) == 5 ;; 25 (%) == 25\% ;; 7 (DVDs) == 7 ;; 9.8 [m/s^2] == 9.8
        4 (cm2) == 4 \text{ cm}^2 ;; 5 (million) != 5 ;; 5 (million) == 5000000 ;; 2(m) != 2
        2 (x) != 2 ;; 2 (abc) != 2 ;; 2 (a-b) != 2 ;; 6 (or more) != 6 ;; 6 (maybe) != 6
        6(days) == 6 ;; 1,200 (t-shirts) == 1200 ;; 2 (3 cm) != 2 ;; 9 == 9 \text{ (marbles)}
    """,
    "percent": r"""
        25 == 25\% ;; 0.25 == 25\% ;; \frac14 == 25 \text{ percent} ;; 12.5 == 12.5\% ;; 25 != 0.25
        25\% != 0.25\% ;; 25\% != 2.5 ;; 2500 != 25\% ;; \frac13 == 33\frac13\% ;; 25\% == 25.0 %
    """,
    "constants and roots": r"""
        2 != 2\pi ;; 2\pi == 2π ;; 2\pi == 2*pi ;; 2 != 2e ;; 2 != \sqrt2 ;; 2 != 2\sqrt{3}
        \frac{\sqrt2}{2} == \frac{1}{\sqrt{2}} ;; 2\sqrt2 == sqrt(8) ;; 2\sqrt2 == √8
        1+\sqrt2 == \sqrt{3+2\sqrt2} ;; 2 == \sqrt[3]{8} ;; -2 == \sqrt[3]{-8} ;; 3 == \log_2 8
        \ln 4 == 2\ln 2 ;; 10 == \binom52 ;; \infty == +\infty ;; \infty != -\infty ;; \infty != 5
        \infty == \text{infinity} ;; 0 == \sin(\pi)
        \frac12 == \cos\frac{\pi}{5}-\cos\frac{2\pi}{5}
        2\pi+2 == 2(\pi+1) ;; 3\pi == \pi(1+2) ;; 4 == \sqrt\frac{32}{2}
    """,
    "expressions": r"""
        x^2-1 == (x-1)(x+1) ;; x^2+x == x(x+1) ;; x^2+1 != (x+1)^2 ;; x != y ;; x != |x| ;; xy == yx
        x != \sqrt{x^2} ;; xy != |xy| ;; 1 == \sin^2 x+\cos^2 x ;; \sin 2x == 2\sin x\cos x
        \tan x != \cot x ;; \sin x == sin(x) ;; \frac{1}{x+1} == \frac{x-1}{x^2-1}
        2^{n+1} == 2^(n+1)
        e^{2x} == \exp(2x) ;; \frac{x^2}{2}+C == 0.5x^2+c ;; R+r != 2r ;; \ln(x^2) == 2\ln x
        3x^2 == 3*x**2 ;; a_1 != a_2 ;; a_2 != a ;; f(x)+1 == 1+f(x) ;; n! == n(n-1)! ;; p-q != q-p
        \frac{n(n+1)}{2} == \binom{n+1}{2} ;; 2m == 2 m ;; 2m == m \cdot 2 ;; x^{-1} == \frac1x
        2\cos x == \cos x \cdot 2 ;; \cos 2x != \cos x \cdot 2 ;; 2e-1 == -1+2e ;; d(x+1) == dx+d
        |x-100| != 100-x ;; ad-bc == da-cb ;; mgh == hgm ;; \sin(\pi x) != 0 ;; e^{-x^2} != 0
        x^2(x+1) == x^3+x^2 ;; 2dx+1 == 1+2xd ;; 6 t^{2} + 2 s == 2s+6t^2 ;; e^x == \mathrm{e}^{x}
    """,
    "equations": r"""
        4 == x=4 ;; x=4 != y=4 ;; x=4 == 4=x ;; 5 => 2+3=5 ;; 5 => x=2+3=5 ;; 17 => m+n=17
        6 != 2x=6 ;; 1 != 2x+y=1 ;; y=2x+3 == 2x+3 ;; y=2x+3 == 2x-y+3=0 ;; y=2x+3 != y=2x-3
        y=2x+3 == f(x)=3+2x ;; x+2y=3 == 2x+4y=6 ;; x+2y=3 != x+2y=4 ;; x=2 != x^2=4 ;; x=2 != 0=0
        30 == \angle ABC=30^\circ ;; 2x == f'(x)=2x ;; 1.5 == x \approx 1.5 ;; y<2x == 2x-y>0
        x^2-1 => (x-1)(x+1)=x^2-1 ;; y<2x != y>2x ;; 12 == \text{Area} = 12
    """,
    "lists and signs": r"""
        1, 23 != 12, 3 ;; 1,2,3 == 3, 1, 2 ;; 1,2 != 1,2,3 ;; 1,1,2 != 1,2,2 ;; \pm 3 == -3, 3
        2, 3 == x=3 \text{ or } x=2 ;; 2, 3 == 2 \text{ and } 3 ;; \pm 3 != -3 ;; k=1,2 == 2,1
        1\pm\sqrt2 == 1-\sqrt2, 1+\sqrt2 ;; 1\pm\sqrt2 != 1+\sqrt2 ;; k=1,2,3 != k=0,2,3
        \frac{1\pm\sqrt5}{2} == \frac12\pm\frac{\sqrt5}{2} ;; x=2,y=5 == y=5,x=2
        x=2,y=5 != x=5,y=2
        1,2,3 != 1,2,3,\ldots ;; (5,100), (2,3) == (2,3),(5,100) ;; (1000,2) == (1,000, 2)
        x=2,y=5 => 2,5 ;; x=2,y=5 !> 5,2 ;; 2, 3 == x_1=2, x_2=3
    """,
    "tuples and sets": r"""
        (1,2) == \left( 1, 2.0 \right) ;; (1,2) != (2,1) ;; (1,2,3) != (1,3,2) ;; (1,2) != \{1,2\}
        \{1,2\} == \{2,1\} ;; \{1,2\} == 2, 1 ;; \{1,2\} == {2,1} ;; \{1,2\} != \{1,2,3\}
        \{5\} == 5
        (2,5) == x=2, y=5 ;; (2,5) == y=5, x=2 ;; (2,5) == (x,y)=(2,5) ;; (2,5) != 5, 2
        (2,2) != 2
        (1,2),(3,4) == (3,4),(1,2) ;; (1,2),(3,4) != (2,1),(3,4) ;; \emptyset == \{\}
        \emptyset != 0
        \emptyset == \text{no solution} ;; \emptyset != \{0\} ;; (1,2,3) == \langle 1,2,3 \rangle
        (1,2,3) == [1,2,3] ;; (1,2) == <1, 2> ;; (\pm1,0) == (1,0),(-1,0) ;; \{\pm1\} == \{1,-1\}
        (3,\frac{\pi}{2}) == (3,\pi/2) ;; \{1,2,3\} != (1,2,3)
    """,
    "intervals": r"""
        [1,2] != (1,2) ;; (1,2] != [1,2) ;; (1,2] == 1<x\le2 ;; (1,2] != 1\le x<2 ;; x>3 == 3<x
        [2,\infty) == x\geq2 ;; (2,\infty) != x\ge2 ;; x>3 != x<3 ;; x>3 != y>3 ;; x>3 != 3
        [0,1] == x\in[0,1] ;; (-\infty,1)\cup(2,\infty) == (2,\infty)\cup(-\infty,1) ;; 1,2 != 1<x<2
        (-\infty,1)\cup(2,\infty) == x<1 \text{ or } x>2 ;; (1,2) == x>1 \text{ and } x<2
        (1,2) != x>1 \text{ or } x<2 ;; [0,2] == [0,1]\cup[1,2] ;; (0,2) != (0,1)\cup(1,2)
        (-\infty,\infty) == \mathbb{R} ;; x\ne2 == \mathbb{R}\setminus\{2\} ;; x \neq 2 != 2
        (3,\infty) == \{x \mid x>3\} ;; [0,\frac12) == [0,0.5) ;; (1,2) != x=1 \text{ or } x=2
        [0,1]\cup[2,3] != [0,1]\cup[2,3.0000001] ;; (0,1)\cup(2,3) != (0,1)
    """,
    "matrices": r"""
        \begin{pmatrix}1&2\\3&4\end{pmatrix} == \begin{bmatrix} 1 & 2 \\ 3 & 4 \\ \end{bmatrix}
        \begin{pmatrix}1&2\\3&4\end{pmatrix} != \begin{pmatrix}1&3\\2&4\end{pmatrix}
        \begin{pmatrix}1&2\\3&4\end{pmatrix} == [[1,2],[3,4]]
        \begin{pmatrix}1&2\\3&4\end{pmatrix} == \left[\begin{array}{cc}1&2\\3&4\end{array}\right]
        \begin{pmatrix}1&2\\3&4\end{pmatrix} != (1,2,3,4)
        \begin{pmatrix}1/2\\-1\end{pmatrix} == \frac12\begin{pmatrix}1\\-2\end{pmatrix}
        \begin{pmatrix}1/2\\-1\end{pmatrix} != \frac13\begin{pmatrix}1\\-2\end{pmatrix}
        \begin{pmatrix}1\\2\end{pmatrix} == (1,2) ;; \begin{pmatrix}1\\2\end{pmatrix} != 2
        \begin{pmatrix}1\\2\end{pmatrix} != \begin{pmatrix}1&2\end{pmatrix}
        -2 == \begin{vmatrix}1&2\\3&4\end{vmatrix}
    """,
    "complex numbers": r"""
        3+4i == 4i+3 ;; 3+4i != 3-4i ;; 3 != 3i ;; 3 != 3 \mathrm{i} ;; 2i == (1+i)^2 ;; -1 == i^2
        -i == \frac1i ;; 2i == \sqrt{-4} ;; \frac{1+i}{2} == 0.5+0.5i ;; -1 == e^{i\pi} ;; 5 == 5+0i
        1\pm2i == 1-2i, 1+2i ;; 3+4i != 4+3i ;; i\sqrt3 == \sqrt{3}i
    """,
    "number bases": r"""
        52_8 == 52_{8} ;; 52_8 == 52 ;; 52_8 != 52_9 ;; 52_8 != 42 ;; 1011 == 1011_2
        1011 == 0b1011
        1011 == 1011_{\text{two}} ;; 10110101 => 1011\,0101 ;; 5 != 5_3 ;; 12 != 11_2+1
        1011_2 != 1101_2 ;; 1011 == (1011)_2 ;; 1011 == 1011 \text{ (base 2)} ;; 1F => 1f
        2A != A2
        1F == \text{1F}_{16} ;; FF == 0xff ;; 1A != A ;; 2E3 !> 2000 ;; AB != BA ;; 1F != 1
    """,
    "Roman numerals": r"""
        XI != IX ;; XLII == \mathrm{XLII} ;; XLII == xlii ;; XLII != 42 ;; MCM != MMC ;; II != -1
        V == \text{V} ;; CD != DC ;; IV != IIII
    """,
    "times and ratios": r"""
        9:30 == 09:30 ;; 6:20 != 3:10 ;; 4:30 \text{ p.m.} == 4:30 PM ;; 4:30 pm != 4:30 am
        9:30 !> 0.3 ;; 45:30 != 15:10 ;; 25:36 == \frac{25}{36}
        4:30 pm == 16:30 ;; 3:2 == \frac32 ;; 3:2 == 6:4 ;; 3:2 != 2:3 ;; 1:2:3 == 2:4:6
        1:2:3 != 1:3:2 ;; 1:20:30 !> 2:40:60
    """,
    "words and options": r"""
        \text{east} == East ;; \text{east} != \text{seat} ;; no != on ;; \text{Yes} == yes
        \text{even} != \text{not even} ;; \text{Alice and Bob} == Bob, Alice ;; true != false
        \text{(B)} == B ;; B == \textbf{(B) } 12 ;; B == \text{Option B} ;; B != C ;; B == b
        B != \text{(A) or (B)} ;; B !> (B) 12 (C) 13 ;; 12 == \text{(B) } 12 ;; E == \text{(E)}
        \text{ellipse} == \text{an ellipse} ;; A, C == \text{C and A} ;; A != A, C
    """,
    "hedges": r"""
        6 != 5 \text{ or } 6 ;; 6 != 6, 7 ;; 6 != 6 \text{ or more} ;; 6 != \text{not } 6
        6 != \pm 6
        6 != \text{at least } 6 ;; 6 != 6 \text{ (or 7)} ;; 6 != [5,6] ;; 0 != 0 \text{ is wrong}
        6 != 6 \text{ maybe } 7 ;; 6 != x<6 ;; 6 != 5 \to 6 ;; 6 != \{5,6\}
    """,
}


@pytest.fixture(scope="module")
def verifier():
    verifier = MathVerifier(timeout_s=60, workers=1)
    yield verifier
    verifier.close()


@pytest.mark.parametrize("kind", KINDS)
def test_pairs_of_a_kind(verifier, kind):
    mistakes = []
    for case in re.split(r";;|\n", KINDS[kind].strip()):
        left, relation, right = re.split(r" (==|!=|=>|!>) ", case.strip())
        for gold, answer in [(left, right), (right, left)][: 1 if ">" in relation else 2]:
            verdict = verifier.check(rf"So it is $\boxed{{{answer}}}$.", [gold])
            if verdict.correct is not relation.startswith("="):
                mistakes.append(f"{gold} {relation} {answer} {verdict.error or ''}")
    assert not mistakes, "\n".join(mistakes)
