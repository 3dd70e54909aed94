"""vLLM and SGLang without their servers, behind the same calls. Several share the card, each with a small cache.

`queue` gives a function that generates the answers, once.
"""

import functools
from collections.abc import Callable
from typing import Any

BATCHES = (1, 8, 32, 128)
_LONGEST, _CHUNK = 4096, 8192


class Vllm:
    def __init__(self, model: str, backend: str, cached_tokens: int, options: dict) -> None:
        import vllm
        from vllm.transformers_utils.config import get_config

        config = get_config(model, False)
        is_gpt_oss = config.model_type == "gpt_oss"
        token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        settings = {
            "skip_tokenizer_init": True,
            "worker_extension_cls": "probe.Probe",
            "max_model_len": _LONGEST,
            "max_num_seqs": max(BATCHES),
            "max_num_batched_tokens": _CHUNK,
            "gpu_memory_utilization": 0.01,
            "kv_cache_memory_bytes": (cached_tokens + _CHUNK) * token_bytes,
            "compilation_config": {"cudagraph_capture_sizes": list(BATCHES)},
            "moe_backend": "triton_unfused" if backend == "triton" and not is_gpt_oss else backend,
            "linear_backend": "auto" if backend == "triton" or is_gpt_oss else backend,
        }
        self.engine, self.sampling, self.vocabulary = (
            vllm.LLM(model, **settings | options),
            vllm.SamplingParams,
            config.vocab_size,
        )
        if (room := self.engine.llm_engine.vllm_config.cache_config.kv_cache_size_tokens) < cached_tokens:
            # vLLM would run the largest batch in parts, and say nothing.
            raise ValueError(f"the cache holds {room} tokens, not {cached_tokens}: raise kv_cache_memory_bytes")

    def queue(self, prompts: list[list[int]], new: int, **sampling: Any) -> Callable[[], Any]:
        """The scheduler has its own process, and would start on the first prompt before the last had come."""
        settings = self.sampling(max_tokens=new, ignore_eos=True, detokenize=False, **sampling)
        self.engine.sleep(level=0)
        self.engine.enqueue([{"prompt_token_ids": row} for row in prompts], settings, use_tqdm=False)
        return self._finish

    def _finish(self) -> Any:
        self.engine.wake_up(["scheduling"])
        return self.engine.wait_for_completion(use_tqdm=False)

    def probe(self, method: str) -> Any:
        return self.engine.collective_rpc(method)[0]

    def score(self, prompt: list[int]) -> list[float]:
        rows = self.queue([prompt], 1, prompt_logprobs=0)()[0].prompt_logprobs[1:]
        return [next(iter(row.values())).logprob for row in rows]


class Sglang:
    def __init__(self, model: str, backend: str, cached_tokens: int, options: dict) -> None:
        import sglang

        settings = {
            "skip_tokenizer_init": True,
            "context_length": _LONGEST,
            "max_running_requests": max(BATCHES),
            "chunked_prefill_size": _CHUNK,
            "max_total_tokens": 2 * cached_tokens + _CHUNK,  # Layers with a sliding window get only a part.
            "cuda_graph_bs_decode": list(BATCHES),
            "sleep_on_idle": True,  # or else it keeps a core busy while another is timed
            "log_level": "info",
            "moe_runner_backend": "flashinfer_mxfp4" if backend == "flashinfer" else backend,
        }
        self.engine = sglang.Engine(model_path=model, **settings | options)
        self.vocabulary = self.engine.tokenizer_manager.model_config.vocab_size
        self.engine.freeze_gc()  # as its server does

    def queue(self, prompts: list[list[int]], new: int, **options: Any) -> Callable[[], Any]:
        sampling = {"max_new_tokens": new, "ignore_eos": True}
        return functools.partial(self.engine.generate, input_ids=prompts, sampling_params=sampling, **options)

    def probe(self, method: str) -> Any:
        """Its workers take no extension."""

    def score(self, prompt: list[int]) -> list[float]:
        (output,) = self.queue([prompt], 1, return_logprob=True, logprob_start_len=0)()
        return [row[0] for row in output["meta_info"]["input_token_logprobs"][1:]]


ENGINES: dict[str, type[Vllm | Sglang]] = {"vllm": Vllm, "sglang": Sglang}
