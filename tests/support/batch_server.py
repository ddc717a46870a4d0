"""A stand-in for OpenAI's files and batches, written from the protocol. It bills every request."""

import itertools
import json
import random
import time
from collections import Counter

from aiohttp import web

from support.scripted_server import ScriptedServer, error

_ENDED = ("completed", "expired", "cancelled", "failed")
_PAGE = 2  # however many are asked for, so that a client must turn pages


class BatchServer(ScriptedServer):
    """A batch moves on when it is looked at, to `validating`, `in_progress` and then its end.

    `holds(batch)` keeps it in progress. `finishes(batch)` is the share of its requests that get
    done before it expires. `fails(body)` may give a request's status and message.
    `before(route)` and `after(route)` may return a response in place of the usual one.
    """

    def __init__(self, model="scripted"):
        self.files, self.batches, self.requests = {}, [], {}
        self.billed = []
        """The body and the reply of each request of a batch that was answered."""
        self.most_requests, self.most_bytes, self.most_queued = 50_000, 200_000_000, None
        self.holds, self.finishes = lambda batch: False, lambda batch: 1
        self.fails = lambda body: None
        self.before = self.after = lambda route: None
        self.unlisted_for = 0
        """How many listings miss a new batch."""
        self._ids, self._order, self._unlisted = itertools.count(), random.Random(0), Counter()
        super().__init__(model)

    @property
    def sizes(self):
        """Of the batches that passed validation."""
        return [len(self.requests[own["id"]]) for own in self.batches if own["status"] != "failed"]

    def billed_twice(self):
        """By prompt and seed, whatever their `custom_id`."""
        samples = Counter(
            (json.dumps(body["messages"]), body["seed"] + place)
            for body, reply in self.billed
            for place in range(len(reply["choices"]))
        )
        return [sample for sample, count in samples.items() if count > 1]

    def _add_routes(self, router):
        for add, path, handler in (
            (router.add_post, "files", self._upload),
            (router.add_get, "files", self._list_files),
            (router.add_get, "files/{id}/content", self._download),
            (router.add_delete, "files/{id}", self._delete),
            (router.add_post, "batches", self._create),
            (router.add_get, "batches", self._list),
            (router.add_get, "batches/{id}", self._retrieve),
            (router.add_post, "batches/{id}/cancel", self._cancel),
        ):
            add(f"/v1/{path}", self._with_faults(handler))

    def _with_faults(self, handler):
        async def handle(request):
            route = handler.__name__.lstrip("_")
            if (response := self.before(route)) is not None:
                return response
            response = await handler(request)
            return response if (other := self.after(route)) is None else other

        return handle

    def _new_file(self, name, purpose, content):
        about = {"id": f"file-{next(self._ids)}", "object": "file", "filename": name}
        about |= {"purpose": purpose, "bytes": len(content), "created_at": int(time.time())}
        self.files[about["id"]] = about, content
        return about

    async def _upload(self, request):
        form = await request.post()
        with form["file"].file as file:
            content = file.read()
        if len(content) > self.most_bytes or not form["file"].filename.endswith(".jsonl"):
            return error(400, "The file is too large, or is no .jsonl file.")
        return web.json_response(self._new_file(form["file"].filename, form["purpose"], content))

    async def _list_files(self, request):
        purpose = request.query["purpose"]
        return _page([own for own, _ in self.files.values() if own["purpose"] == purpose], request)

    async def _download(self, request):
        if (file := self.files.get(request.match_info["id"])) is None:
            return error(404, "No such file.")
        return web.Response(body=file[1])

    async def _delete(self, request):
        if self.files.pop(request.match_info["id"], None) is None:
            return error(404, "No such file.")
        return web.json_response({"id": request.match_info["id"], "deleted": True})

    async def _create(self, request):
        given = await request.json()
        if given["input_file_id"] not in self.files or given["completion_window"] != "24h":
            return error(400, "No such file, or no such window.")
        lines = self.files[given["input_file_id"]][1].split(b"\n")
        batch = given | {"id": f"batch_{next(self._ids)}", "object": "batch"}
        batch |= {"status": "validating", "created_at": int(time.time())}
        self.requests[batch["id"]] = [json.loads(line) for line in lines if line]
        self._unlisted[batch["id"]] = self.unlisted_for
        self.batches.append(batch)
        return web.json_response(batch)

    async def _list(self, request):
        listed = [batch for batch in self.batches if self._unlisted[batch["id"]] <= 0]
        self._unlisted.subtract(list(self._unlisted))
        return _page(listed, request)

    async def _retrieve(self, request):
        if (batch := self._batch(request)) is None:
            return error(404, "No such batch.")
        self.advance(batch)
        return web.json_response(batch)

    async def _cancel(self, request):
        if (batch := self._batch(request))["status"] in _ENDED:
            return error(409, f"Cannot cancel a batch with status '{batch['status']}'.")
        batch["status"] = "cancelling"
        return web.json_response(batch)

    def _batch(self, request):
        return next((own for own in self.batches if own["id"] == request.match_info["id"]), None)

    def advance(self, batch):
        if batch["status"] == "validating":
            fault = self._fault(batch)
            batch["status"] = "failed" if fault else "in_progress"
            batch["errors"] = fault and {"data": [{"code": fault[0], "message": fault[1]}]}
        elif batch["status"] == "cancelling":
            self._end(batch, "cancelled", 0.5)
        elif batch["status"] == "in_progress" and not self.holds(batch):
            share = self.finishes(batch)
            self._end(batch, "completed" if share == 1 else "expired", share)

    def _fault(self, batch):
        lines = self.requests[batch["id"]]
        if not 0 < len(lines) <= self.most_requests:
            return "too_many_requests", "The file has no requests, or too many."
        if len({line["custom_id"] for line in lines}) < len(lines):
            return "duplicate_custom_id", "Each custom_id must be unique."
        if any((line["method"], line["url"]) != ("POST", batch["endpoint"]) for line in lines):
            return "mismatched_url", "A request's url is not the batch's endpoint."
        if any(line["body"]["model"] != self.model for line in lines):
            return "model_not_found", "The model is not supported by the Batch API."
        queued = [batch, *(own for own in self.batches if own["status"] == "in_progress")]
        tokens = 30 * sum(len(self.requests[own["id"]]) for own in queued)
        if self.most_queued is not None and tokens > self.most_queued:
            limit = f"Limit: {self.most_queued:,} enqueued tokens."
            return "token_limit_exceeded", f"Enqueued token limit reached. {limit}"
        return None

    def _end(self, batch, status, share):
        lines = self._order.sample(self.requests[batch["id"]], len(self.requests[batch["id"]]))
        results = {"output_file_id": [], "error_file_id": []}
        for number, line in enumerate(lines):
            result = {"custom_id": line["custom_id"], "response": None, "error": None}
            if number >= share * len(lines):
                result["error"] = {"code": f"batch_{status}", "message": f"It was {status}."}
            elif fault := self.fails(line["body"]):
                body = {"error": {"message": fault[1]}}
                result["response"] = {"status_code": fault[0], "body": body}
            else:
                result["response"] = {"status_code": 200, "body": self._bill(line["body"])}
            is_good = result["response"] and result["response"]["status_code"] == 200
            results["output_file_id" if is_good else "error_file_id"].append(result)
        for name, own in results.items():
            text = "".join(json.dumps(result, ensure_ascii=False) + "\n" for result in own)
            if own:
                batch[name] = self._new_file("results.jsonl", "batch_output", text.encode())["id"]
        done, failed = map(len, results.values())
        batch["request_counts"] = {"total": len(lines), "completed": done, "failed": failed}
        batch["status"] = status

    def _bill(self, body):
        choices = [
            {"index": place, "finish_reason": "stop"}
            | self._chat_choice(body, random.Random(body["seed"] + place))
            for place in range(min(body.get("n", 1), self.most_choices))
        ]
        usage = {"prompt_tokens": 30, "completion_tokens": 10 * len(choices)}
        self.billed.append((body, reply := {"choices": choices, "usage": usage}))
        return reply


def _page(oldest_first, request):
    items = oldest_first[::-1]
    if after := request.query.get("after"):
        items = items[[own["id"] for own in items].index(after) + 1 :]
    return web.json_response({"data": items[:_PAGE], "has_more": len(items) > _PAGE})
