"""A judge that needs no engine."""

import json
import re

from rollmill.pipeline.scoring.judges.client import NoAnswerError, UnreadableError
from rollmill.pipeline.scoring.verdict import Reply

PROMPT = [{"role": "user", "content": "Why?"}]
A, B = r"\boxed{A}", r"\boxed{B}"


class ScriptedJudgeClient:
    """Replies with what `script` makes of each question."""

    def __init__(self, script, reads_probabilities=False):
        self.script, self.questions, self.reads_probabilities = script, [], reads_probabilities

    async def ask(self, question, read):
        self.questions.append(question)
        reply = self.script(question)
        try:
            return json.loads(json.dumps(read(Reply(reply) if isinstance(reply, str) else reply)))
        except UnreadableError as error:
            raise NoAnswerError("judge_unreadable", str(error)) from error


def shown(question):
    """The fenced texts of a question, by name."""
    fences = re.findall(r"<([\w ]+) (\w{6})>\n(.*?)\n</\1 \2>", question.prompt[0]["content"], re.S)
    return {name: text for name, _, text in fences}


def likes_longer(question):
    texts = shown(question)
    return A if len(texts["answer A"]) > len(texts["answer B"]) else B


def is_down(question):
    raise NoAnswerError("judge_failed", "connection refused")
