"""What the engines that work on token ids share, so that they give the same rows."""

from rollmill.pipeline.models.chat_format import ChatFormat, EncodedPrompt
from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.sampling.engine import Engine, RequestError, Sample


class TokenEngine(Engine):
    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self.base = resolve_model(settings.model, settings.revision)
        self.format = ChatFormat(self.base, settings)
        self.revision = self.base.revision
        self.tokenizer_hash = self.format.tokenizer_hash
        self.template_hash = self.format.template_hash
        self.context_length: int | None = None

    def reply_limit(self, prompt: EncodedPrompt, max_tokens: int) -> int:
        if self.context_length is None:
            return max_tokens
        room = self.context_length - len(prompt.token_ids)
        if room < 1:
            raise RequestError(
                "prompt_too_long",
                f"the prompt has {len(prompt.token_ids)} tokens, and the model's context "
                f"{self.context_length}",
            )
        return min(max_tokens, room)

    def sample_of(
        self, prompt: EncodedPrompt, token_ids: list[int], logprobs: list[float], finish_reason: str
    ) -> Sample:
        return Sample(
            completion=prompt.opening + self.format.text_of(token_ids),
            prefill=prompt.opening,
            finish_reason=finish_reason,
            prompt_token_ids=prompt.token_ids,
            completion_token_ids=token_ids,
            logprobs=logprobs,
            logprobs_mode=self.logprobs_mode,
            prompt_tokens=len(prompt.token_ids),
            completion_tokens=len(token_ids),
        )
