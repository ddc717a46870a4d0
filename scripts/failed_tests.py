"""Prints a line for each test that failed in a JUnit report: its name and its reason.

pytest's own summary has either whole messages or, cut to the terminal's width, none.
"""

import sys
from xml.etree import ElementTree

REASON_CHARS = 200

for case in ElementTree.parse(sys.argv[1]).iter("testcase"):
    for fault in (*case.iter("failure"), *case.iter("error")):
        reason = " ".join(fault.get("message", "").split())[:REASON_CHARS]
        print(f"FAILED {case.get('classname')}::{case.get('name')}: {reason}")
