"""vLLM's routes on the simulated scheduler, in the time of the running event loop."""

import asyncio
import math
import random
from collections import Counter
from pathlib import Path

import numpy as np
import orjson

from support.simulated_vllm import hardware
from support.simulated_vllm.metrics import metrics_text
from support.simulated_vllm.replies import Lengths, Reply, logprob_of
from support.simulated_vllm.scheduler import Scheduler, Sequence

_DEV_ROUTES = {"sleep", "wake_up", "reset_prefix_cache", "collective_rpc", "server_info"}
_DEV_ROUTES |= {"weight_info", "update_weight_version"}


class Refusal(Exception):
    """Its arguments are a status and a message."""


class SimulatedVllm:
    """A simulated second takes 1 / `speedup` of the loop's."""

    def __init__(
        self,
        model="simulated",
        scheduler=None,
        *,
        lengths=Lengths(),  # noqa: B008
        speedup=1.0,
        max_model_len=16_384,
        end_token=256,
        dev_mode=True,
        has_metrics=True,
        prompt_tokens_details=False,
    ):
        self.model, self.scheduler, self.lengths = str(model), scheduler or Scheduler(), lengths
        self.speedup, self.max_model_len, self.end_token = speedup, max_model_len, end_token
        self.dev_mode, self.has_metrics = dev_mode, has_metrics
        self.prompt_tokens_details = prompt_tokens_details
        self.counters = self.scheduler.counters
        self.adapters, self.weights, self.weight_version = {}, None, "default"
        self.requests, self.finish_reasons = 0, Counter()
        self.begun = []
        """Each `Reply` whose first token was asked for."""
        self.delivered = 0
        """The tokens of the replies whose end was sent."""
        self._futures, self._timer, self._epoch = {}, None, None
        self._seeds = random.Random(0)

    async def handle(self, path, body=None):
        """A status and the response's bytes. Cancelling this aborts the request, as in vLLM."""
        name = path.partition("?")[0].removeprefix("/v1").strip("/")
        route = getattr(self, f"_route_{name}", None)
        try:
            if route is None or (name in _DEV_ROUTES and not self.dev_mode):
                raise Refusal(404, "Not Found")
            self.catch_up()
            status, reply = 200, await route(body or {})
        except Refusal as refusal:
            status, message = refusal.args
            reply = {"error": {"message": message, "code": status}}
        if isinstance(reply, str):
            return status, reply.encode()
        return status, orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)

    def catch_up(self, at_least=0.0):
        """Brings the scheduler and its counters to the present, which it gives."""
        loop = asyncio.get_running_loop()
        if self._epoch is None:
            self._epoch = loop.time()
        now = max(at_least, (loop.time() - self._epoch) * self.speedup)
        for sequence in self.scheduler.run_until(now):
            self._end(sequence)
        return now

    def _end(self, sequence):
        if (future := self._futures.pop(sequence, None)) and not future.done():
            future.set_result(None)

    def _set_timer(self):
        def on_time():
            self.catch_up(time)  # a timer may fire a rounding error early
            self._set_timer()

        if self._timer:
            self._timer.cancel()
        if (time := self.scheduler.next_event()) < math.inf:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_at(self._epoch + time / self.speedup, on_time)

    async def _stall(self, seconds):
        now = self.catch_up()
        end = self.scheduler.stall(seconds)
        self._set_timer()
        await asyncio.sleep((end - now) / self.speedup)

    async def _run(self, sequences):
        futures = []
        try:
            for sequence in sequences:
                self.scheduler.add(sequence)
                futures.append(asyncio.get_running_loop().create_future())
                self._futures[sequence] = futures[-1]
            self._set_timer()
            for future in futures:
                await future
        except ValueError as error:
            raise Refusal(400, str(error)) from error
        finally:
            if unfinished := [own for own in sequences if self._futures.pop(own, None)]:
                self.catch_up()
                for sequence in unfinished:
                    self.scheduler.abort(sequence)
                self._set_timer()

    async def _route_completions(self, body):
        self.requests += 1
        if (name := body.get("model")) not in (self.model, *self.adapters):
            raise Refusal(404, f"The model `{name}` does not exist.")
        given = body["prompt"]
        prompts = [np.array(own) for own in (given if isinstance(given[0], list) else [given])]
        planned = [self._plan(body, own, i) for own in prompts for i in range(body.get("n", 1))]
        policy, is_alone = self.adapters.get(name, self.weights), not self.scheduler.running
        await self._run([sequence for sequence, *_ in planned])
        choices = []
        for index, (sequence, prompt, reply, tokens, reason) in enumerate(planned):
            if sequence.finished_at is None:
                tokens, reason = tokens[: sequence.length - len(prompt)], "abort"
            self.finish_reasons[reason] += 1
            self.delivered += reply.length * (reason == "stop")
            choice = {"index": index, "text": "", "finish_reason": reason}
            if body.get("return_token_ids"):
                choice |= {"token_ids": tokens, "prompt_token_ids": prompt}
            choices.append(choice | self._logprobs(body, policy, prompt, tokens, is_alone))
        usage = {
            "prompt_tokens": sum(map(len, prompts)),
            "completion_tokens": sum(own.length - own.prompt_length for own, *_ in planned),
        }
        cached = {"cached_tokens": planned[-1][0].cached_tokens}
        usage["prompt_tokens_details"] = cached if self.prompt_tokens_details else None
        return {"model": name, "choices": choices, "usage": usage}

    def _plan(self, body, prompt, child):
        most = body.get("max_tokens", 16)
        if most < 1 or len(prompt) + most > self.max_model_len:
            limit = f"This model's maximum context length is {self.max_model_len} tokens"
            raise Refusal(400, f"{limit}, and {len(prompt)} + {most} were requested.")
        seed = self._seeds.getrandbits(63) if body.get("seed") is None else body["seed"] + child
        if body.get("temperature") == 0:
            seed = None
        stop = (
            None if body.get("ignore_eos") else [*body.get("stop_token_ids", []), self.end_token][0]
        )
        reply = Reply.to(prompt, self.lengths, seed)
        tokens, ends = reply.continued(prompt, most, stop, seed)
        if (
            reply.prompt_length == len(prompt)
            and "stop_token_ids" in body
            and body.get("top_k") != 1
        ):
            self.begun.append(reply)
        sequence = Sequence(
            np.concatenate([prompt, tokens]),
            len(prompt),
            body["model"] if body["model"] in self.adapters else None,
            salt=hash(body.get("cache_salt") or 0),
            reads_cache=body.get("prompt_logprobs") is None,
        )
        return sequence, prompt, reply, tokens, "stop" if ends else "length"

    def _logprobs(self, body, policy, prompt, tokens, is_alone):
        value, fields = logprob_of(policy), {}
        if body.get("prompt_logprobs") is not None:
            given = ({str(token): {"logprob": value}} for token in prompt[1:].tolist())
            fields["prompt_logprobs"] = [None, *given]
        if body.get("logprobs") is not None:
            sampled = np.full(len(tokens), 0.0 if body.get("top_k") == 1 else value)
            fields["logprobs"] = {"token_logprobs": sampled}
        if body.get("logprobs"):
            # Far from any real trainer's. As on a GPU, other requests change the last digits.
            top = value - 100 - (0 if is_alone else 1e-7 * self._seeds.random())
            fields["logprobs"]["top_logprobs"] = [{"token_id:0": top}] * len(tokens)
        return fields

    async def _route_health(self, body):
        return ""

    async def _route_metrics(self, body):
        if not self.has_metrics:
            raise Refusal(404, "Not Found")
        return metrics_text(self.model, self.scheduler, self.finish_reasons)

    async def _route_models(self, body):
        base = {"id": self.model, "root": self.model, "max_model_len": self.max_model_len}
        adapters = [{"id": n, "root": at, "parent": self.model} for n, at in self.adapters.items()]
        return {"data": [base, *adapters]}

    async def _route_load_lora_adapter(self, body):
        name, path = body["lora_name"], body["lora_path"]
        if name in self.adapters:
            raise Refusal(400, f"The adapter {name} is already loaded.")
        if not Path(path, "adapter_config.json").is_file():
            raise Refusal(404, f"There is no adapter at {path}.")
        await self._stall(hardware.ADAPTER_LOAD_S)
        self.adapters[name] = path
        return "Success"

    async def _route_unload_lora_adapter(self, body):
        if self.adapters.pop(body["lora_name"], None) is None:
            raise Refusal(404, f"The adapter {body['lora_name']} is not loaded.")
        return "Success"

    async def _route_sleep(self, body):
        """It aborts the requests in flight. Later ones wait until it wakes."""
        for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
            self.scheduler.abort(sequence)
            self._end(sequence)
        self.scheduler.reset_prefix_cache()
        self.scheduler.is_paused = True
        await self._stall(hardware.SLEEP_S)
        return ""

    async def _route_wake_up(self, body):
        if self.scheduler.is_paused:
            await self._stall(hardware.WAKE_S)
            self.catch_up()
            self.scheduler.is_paused = False
            self._set_timer()
        return ""

    async def _route_reset_prefix_cache(self, body):
        return {"success": self.scheduler.reset_prefix_cache()}

    async def _route_collective_rpc(self, body):
        path = body["kwargs"]["weights_path"]
        if self.scheduler.is_paused or not Path(path).is_dir():
            raise Refusal(500, "Call to collective_rpc method failed")
        await self._stall(hardware.WEIGHTS_LOAD_S)
        self.weights = None if path == self.model else path
        return {"results": [None]}

    async def _route_update_weight_version(self, body):
        self.weight_version = body["new_version"]
        return {"success": True}

    async def _route_weight_info(self, body):
        return {"weight_version": self.weight_version}

    async def _route_server_info(self, body):
        return {
            "vllm_config": "seed=0, dtype=torch.bfloat16, quantization=None, device_config=cuda"
        }
