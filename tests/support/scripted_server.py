"""A loopback server with OpenAI's chat route and vLLM's routes, for faults and volume."""

import asyncio
import json
import math
import random
import re
import threading
from pathlib import Path

from aiohttp import web

_CALL = re.compile(r"<tool_call>\s*(.*?)\s*</tool_call>", re.DOTALL)


def right_answer(prompt):
    letters, text = re.search(r"Letters?: (.*)\nText: (\w+)", prompt).groups()
    counts = {letter: text.count(letter) for letter in letters.split(", ")}
    return json.dumps(counts if len(counts) > 1 else counts[letters])


def counts_with(chance):
    """A `reply` that is right with this chance."""

    def reply(prompt, rng):
        answer = right_answer(prompt) if rng.random() < chance else "999"
        return f"<think>so</think><answer>{answer}</answer>"

    return reply


def call(name, /, **arguments):
    """A tool call in a reply's text. The chat route gives it as the API's `tool_calls`."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def turns(*replies):
    """A `reply` that gives these in an episode's turns, and then repeats the last."""
    return lambda prompt, rng: replies[min(prompt.turn, len(replies) - 1)]


class Prompt(str):
    """A conversation's text, its `turn` (0 for the first reply) and its `last` message's text."""

    turn: int
    last: str

    @classmethod
    def of_messages(cls, messages):
        prompt = cls("\n".join(message["content"] or "" for message in messages))
        prompt.turn = sum(message["role"] == "assistant" for message in messages)
        prompt.last = messages[-1]["content"]
        return prompt

    @classmethod
    def of_text(cls, text):
        """In the tiny models' template."""
        prompt = cls(text)
        *seen, _ = text.split("<|start|>assistant\n")
        prompt.turn = max(0, len(seen) - 1)
        last = "".join(seen[-1:]).rpartition("<|start|>")[2].partition("\n")[2]
        prompt.last = re.sub(r"<tool_response>\n|\n</tool_response>|<\|end\|>\n", "", last)
        return prompt


def _chat_message(text, has_tools):
    found = re.findall(_CALL, text) if has_tools else []
    if not found:
        return {"message": {"content": text}}
    calls = []
    for index, written in enumerate(found):
        parts = re.fullmatch(r'\{"name": "(.*?)", "arguments": (.*)\}', written, re.DOTALL)
        function = {"name": parts[1] if parts else "", "arguments": parts[2] if parts else written}
        calls.append({"id": f"call_{index}", "type": "function", "function": function})
    content = re.sub(_CALL, "", text).rstrip() or None
    return {"message": {"content": content, "tool_calls": calls}, "finish_reason": "tool_calls"}


def error(status, message, headers=None, **fields):
    body = {"error": {"message": message, **fields}}
    return web.json_response(body, status=status, headers=headers)


class ScriptedServer:
    """`intercept(request, body)` may wait, and may return a response in place of the usual."""

    def __init__(self, model="scripted", tokenizer=None, port=0, unix_socket=None, tls=None):
        self.port, self.unix_socket, self.tls = port, unix_socket, tls
        self.model, self.tokenizer = str(model), tokenizer
        self.reply = counts_with(0.5)
        self.top_tokens = None
        """Like `reply`, for a request that asks for them: each likely first token's probability."""
        self.intercept = None
        self.most_choices = 1000
        self.processed_logprobs = True
        self.adapters = {}
        self.bodies = []
        self.dev_mode, self.device, self.dtype = True, "cuda", "torch.float32"
        self.weights, self.weight_version = self.model, "default"
        self.refused_cache_resets = 0
        self.asleep = False
        self.steered = []
        """Each call that changed the server: its route, and the requests then in flight."""
        self.sampled_with = {}
        """By seed, the weights and the adapter that gave the last answer to it."""
        self.answered = self.in_flight = self.most_in_flight = 0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()

    def restart(self):
        """Forgets what it was given, as a new process would."""
        self.adapters.clear()
        self.weights, self.weight_version = self.model, "default"

    def stop(self):
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _start(self):
        app = web.Application(client_max_size=1 << 28)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._models)
        app.router.add_post("/v1/chat/completions", self._sample)
        app.router.add_post("/openai/{azure:.+}/chat/completions", self._sample)
        app.router.add_post("/v1/completions", self._sample)
        app.router.add_post("/v1/{verb:load|unload}_lora_adapter", self._adapter)
        app.router.add_get("/weight_info", self._weight_info)
        app.router.add_get("/server_info", self._server_info)
        routes = "collective_rpc|update_weight_version|reset_prefix_cache|sleep|wake_up"
        app.router.add_post(f"/{{route:{routes}}}", self._steer)
        self._add_routes(app.router)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
        await self._runner.setup()
        if self.unix_socket:
            await web.UnixSite(self._runner, self.unix_socket).start()
            self.url = f"unix:{self.unix_socket}"
            return
        await web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=self.tls).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}/v1"

    def _add_routes(self, router):
        """For a subclass."""

    async def _models(self, request):
        cards = [{"id": self.model, "root": self.model, "max_model_len": 2048}]
        cards += [{"id": name, "parent": self.model} for name in self.adapters]
        return web.json_response({"data": cards})

    async def _adapter(self, request):
        body = await request.json()
        if request.match_info["verb"] == "unload":
            self.adapters.pop(body["lora_name"], None)
        else:
            self.adapters[body["lora_name"]] = body["lora_path"]
        return web.Response(text="Success")

    async def _weight_info(self, request):
        if not self.dev_mode:
            raise web.HTTPNotFound
        return web.json_response({"weight_version": self.weight_version})

    async def _server_info(self, request):
        config = f"seed=0, dtype={self.dtype}, quantization=None, device_config={self.device}"
        return web.json_response({"vllm_config": config})

    async def _steer(self, request):
        if not self.dev_mode:
            raise web.HTTPNotFound
        route, body = request.match_info["route"], await request.json()
        self.steered.append((route, self.in_flight))
        if route == "collective_rpc":
            assert body["method"] == "reload_weights"
            if self.asleep or not Path(path := body["kwargs"]["weights_path"]).is_dir():
                return error(500, "Call to collective_rpc method failed")
            self.weights = path
        elif route == "update_weight_version":
            self.weight_version = body["new_version"]
        elif route in ("sleep", "wake_up"):
            self.asleep = route == "sleep"
        elif self.refused_cache_resets:
            self.refused_cache_resets -= 1
            return web.json_response({"success": False})
        return web.json_response({"success": True})

    async def _sample(self, request):
        body = await request.json()
        if "return_tokens_as_token_ids" in body and isinstance(body["prompt"][0], list):
            return self._probe(body)
        self.bodies.append(body)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            if self.intercept and (response := await self.intercept(request, body)) is not None:
                return response
        finally:
            self.in_flight -= 1
        if body["model"] not in (self.model, *self.adapters):
            return error(404, f"The model `{body['model']}` does not exist.")
        if self.asleep:
            return error(400, "The server is asleep.")
        if "prompt_logprobs" in body:
            return self._prompt_logprobs(body)
        self.sampled_with[body.get("seed")] = (self.weights, self.adapters.get(body["model"]))
        make = self._chat_choice if "messages" in body else self._token_choice
        choices = [
            {"index": i, "finish_reason": "stop"}
            | make(body, random.Random(body.get("seed", len(self.bodies)) + i))
            for i in range(min(body.get("n", 1), self.most_choices))
        ]
        self.answered += len(choices)
        usage = {"prompt_tokens": 30, "completion_tokens": 10 * len(choices)}
        return web.json_response({"choices": choices, "usage": usage})

    def _prompt_logprobs(self, body):
        """A token's is an eighth of its id, below 0."""
        choices = [
            {"index": i, "prompt_logprobs": [None, *({t: {"logprob": -t / 8}} for t in prompt[1:])]}
            for i, prompt in enumerate(body["prompt"])
        ]
        return web.json_response({"choices": choices})

    def _probe(self, body):
        if body["model"] not in (self.model, *self.adapters):
            return error(404, f"The model `{body['model']}` does not exist.")
        tops = self.top_logprobs(self.weights, self.adapters.get(body["model"]), body["prompt"])
        named = ({f"token_id:{token}": value for token, value in top.items()} for top in tops)
        choices = [{"index": i, "logprobs": {"top_logprobs": [top]}} for i, top in enumerate(named)]
        return web.json_response({"choices": choices})

    def top_logprobs(self, weights, adapter, prompts):
        """Far from any model's, so they show only that each policy is another."""
        return [{0: -100 - random.Random(f"{weights} {adapter}").random()}] * len(prompts)

    def _chat_choice(self, body, rng):
        prompt = Prompt.of_messages(body["messages"])
        if body.get("top_logprobs") and self.top_tokens:
            listed = [*self.top_tokens(prompt, rng).items()][: body["top_logprobs"]]
            top = [{"token": token, "logprob": math.log(p)} for token, p in listed]
            first = {"logprobs": {"content": [top[0] | {"top_logprobs": top}]}}
            return first | {"message": {"content": top[0]["token"]}, "finish_reason": "length"}
        reply = self.reply(prompt, rng)
        return reply if isinstance(reply, dict) else _chat_message(reply, "tools" in body)

    def _token_choice(self, body, rng):
        probe = body["top_k"] == 1
        prompt = Prompt.of_text(self.tokenizer.decode(body["prompt"]))
        if body["logprobs"]:
            listed = self.top_tokens(prompt, rng).items()
            top = {self.tokenizer.encode(token)[0]: math.log(p) for token, p in listed}
            named = {f"token_id:{token}": value for token, value in top.items()}
            logprobs = {"token_logprobs": [*top.values()][:1], "top_logprobs": [named]}
            return {"token_ids": [*top][:1], "logprobs": logprobs, "finish_reason": "length"}
        text = "hey" if probe else self.reply(prompt, rng)
        tokens = self.tokenizer.encode(text + "<|end|>")
        logprob = 0.0 if probe and self.processed_logprobs else -0.5
        return {"token_ids": tokens, "logprobs": {"token_logprobs": [logprob] * len(tokens)}}
