"""Runs a vLLM engine in this process, step by step, with one of the drafting methods that are compared."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from agspec_adapters.vllm import engine_arguments
from agspec_adapters.vllm.versions import has_v2_runner, installed_version

_WORKERS = "agspec_adapters.vllm.bench"


class Engine:
    def __init__(self, arguments: Mapping[str, Any], *, with_agspec: bool, forced: bool, crowded: bool = False) -> None:
        """With `forced`, which is for models with random weights, a request writes the reply that it comes with.

        With `crowded` too, the engine takes little of the device's memory, and `time_steps` must be called first.
        """
        from vllm import LLM

        if forced and has_v2_runner(installed_version()):
            module = "crowded" if crowded else "forcing"
            worker = "AgSpecWorker" if with_agspec else "PlainWorker"
            arguments = {**arguments, "worker_cls": f"{_WORKERS}.{module}.{worker}"}
        elif forced:
            arguments = {**arguments, "worker_cls": f"{_WORKERS}.forcing_v1_runner.ForcingWorker"}
        self._llm = LLM(**(engine_arguments(**arguments) if with_agspec else arguments))
        self._engine = self._llm.llm_engine
        self._core = self._engine.engine_core.engine_core
        # With tensor parallelism the workers are in other processes, where nothing is timed or counted.
        self._worker = getattr(self._core.model_executor, "driver_worker", None)
        self._with_agspec = with_agspec
        self._forced = forced
        self.draft_seconds = 0.0
        """Drafting has held up the engine's loop for this long. A drafter on the device adds nothing."""

    @property
    def max_len(self) -> int:
        return int(self._engine.model_config.max_model_len)

    @property
    def failures(self) -> Counter[str]:
        link = self._drafting() if self._with_agspec else None
        return Counter(link.failures.counts if link else {})

    def chat_prompt(self, messages: list[dict[str, Any]], tools: Sequence[Any] = ()) -> list[int] | None:
        """Returns the prompt's tokens, or None if the model has no chat template."""
        tokenizer = self._llm.get_tokenizer()
        if not getattr(tokenizer, "chat_template", True):
            return None
        return list(
            tokenizer.apply_chat_template(
                messages, tools=list(tools) or None, add_generation_prompt=True, tokenize=True, return_dict=False
            )
        )

    def submit(
        self, request_id: str, prompt: list[int], reply: list[int], tags: Mapping[str, Any], temperature: float = 0
    ) -> None:
        """Adds a request. `tags` go into `extra_args`. Unless the engine is forced, `reply` only sets `max_tokens`."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = SamplingParams(
            temperature=temperature,
            max_tokens=len(reply),
            ignore_eos=self._forced,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            extra_args={"force": reply, **tags} if self._forced else dict(tags),
        )
        self._engine.add_request(request_id, {"prompt_token_ids": prompt}, params)

    def step(self) -> Iterator[tuple[str, Sequence[int], bool]]:
        """Returns, for each request that got tokens, its id, those tokens, and whether it has finished."""
        return ((each.request_id, each.outputs[0].token_ids, each.finished) for each in self._engine.step())

    def abort(self, request_ids: list[str]) -> None:
        self._engine.abort_request(request_ids)
        self._drain()

    def time_steps(self) -> None:
        """Has a `crowded` engine take the timings that size its drafts. The device must be otherwise idle."""
        self._llm.collective_rpc("time_steps")

    def warm_up(self, batches: Sequence[int]) -> None:
        """Keeps first-use costs, such as compiling `ngram`, off the clock."""
        for batch in batches:
            for number in range(batch):
                pattern = list(range(100 + number, 140 + number))
                self.submit(f"warm-up {number}", pattern * 2, pattern * 2, {})
            while self._engine.has_unfinished_requests():
                self._engine.step()
        self._drain()
        if drafting := self._drafting():
            for name in ["add", "send", "collect"] if self._with_agspec else ["propose"]:
                setattr(drafting, name, self._timed(getattr(drafting, name)))

    def remember(self, replies: list[list[int]]) -> None:
        """Gives the replies to vLLM's suffix drafter, as if it had seen them written."""
        self._llm.collective_rpc(
            _remember_on_device if has_v2_runner(installed_version()) else _remember, args=(replies,)
        )

    def forget(self) -> None:
        """Clears the prefix cache, and the replies that vLLM's suffix drafter has seen. This needs the V2 runner."""
        self._drain()
        self._llm.reset_prefix_cache()
        self._llm.collective_rpc(_forget)
        self.draft_seconds = 0.0

    def resume(self) -> None:
        """Tells the plugin that the pause since the last step is no part of a step."""
        (self._pipeline() or self._core.scheduler._sync.synchronous).skip()

    def _drain(self) -> None:
        # These steps free the last requests' slots.
        while self._core.scheduler.has_requests() or self._core.batch_queue:
            self._core.step_fn()

    def _pipeline(self) -> Any:
        """Returns the object that gets drafts in the worker under async scheduling, or else None."""
        return getattr(getattr(self._worker, "_fast", None), "pipeline", None)

    def _drafting(self) -> Any:
        """Returns AgSpec's link to the sidecar or vLLM's drafter, or None if nothing drafts on the CPU."""
        if self._with_agspec:
            return getattr(self._pipeline() or getattr(self._core.scheduler, "_sync", None), "link", None)
        return getattr(getattr(self._worker, "model_runner", None), "drafter", None)

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self.draft_seconds += time.perf_counter() - start

        return timed


def _remember(worker: Any, replies: list[list[int]]) -> None:
    cache = worker.model_runner.drafter.suffix_cache
    for number, reply in enumerate(replies):
        cache.start_request(f"history {number}", [])
        cache.add_active_response(f"history {number}", reply)
        cache.stop_request(f"history {number}")


def _forget(worker: Any) -> None:
    import torch

    if speculator := worker.model_runner.speculator:
        with torch.inference_mode():
            speculator.reset_state()


def _remember_on_device(worker: Any, replies: list[list[int]]) -> None:
    import torch

    states = worker.model_runner.req_states
    states.req_id_to_index["history"] = 0  # Slot 0 is free.
    states.prompt_len.np[0] = 0
    with torch.inference_mode():
        for reply in replies:
            tokens = torch.tensor(reply[: states.max_model_len], dtype=torch.int32)
            states.all_token_ids.gpu[0, : len(tokens)] = tokens
            states.total_len.gpu[0] = len(tokens)
            worker.model_runner.speculator.on_requests_finished(["history"])
    del states.req_id_to_index["history"]
