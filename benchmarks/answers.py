"""How far a trained mixture's answers over HTTP lie apart, with the switch on and on the engine's own back ends.

python benchmarks/answers.py FOLDER      The first run quantises Granite 3.1 1B into FOLDER, and needs no GPU.
"""

import argparse
import contextlib
import itertools
import json
import math
import re
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import contest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tabulate import tabulate

import mxfp4mm
from mxfp4mm.bench import machine, servers
from mxfp4mm.schemes import compressed_tensors_config

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS, WINDOW, PROMPT, ANSWER = 8192, 512, 64, 64
_PARTS = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}
_FLAGS = {
    "vllm": "--max-model-len 1024 --max-num-seqs 8 --gpu-memory-utilization 0.01 --kv-cache-memory-bytes 1000000000",
    "sglang": "--context-length 1024 --max-running-requests 8 --max-total-tokens 16384",
}
_AGAINST = {"vllm": ["humming", "marlin"], "sglang": [servers.DEFAULT]}


class Answers(NamedTuple):
    log_probabilities: list[float]  # of the text's tokens
    greedy: list[list[int]]


def write_checkpoint(folder: Path, engine: str) -> None:
    """vLLM gets its own form for MXFP4 experts, since for compressed-tensors it has only one back end on Hopper."""
    codes, quantization = "weight", {"quant_method": "mxfp4"}
    if engine == "sglang":
        dense = {"lm_head", "re:.*self_attn.*", "re:.*gate$"}
        codes, quantization = "weight_packed", compressed_tensors_config({16: set()}, dense)
    source, tensors = Path(snapshot_download(MODEL)), {}
    for key, tensor in load_file(source / "model.safetensors").items():
        if not (match := re.fullmatch(r"(.*)\.(input_linear|output_linear)\.weight", key)):
            tensors[key] = tensor
            continue
        for (expert, weight), (place, part) in itertools.product(enumerate(tensor), enumerate(_PARTS[match[2]])):
            stem, pair = (
                f"{match[1]}.experts.{expert}.{part}",
                mxfp4mm.quantize(weight.chunk(len(_PARTS[match[2]]))[place]),
            )
            tensors[f"{stem}.{codes}"], tensors[f"{stem}.weight_scale"] = (x.view(torch.uint8) for x in pair)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))


def _answers(server: servers.Server, tokens: list[int]) -> Answers:
    def complete(first: int, length: int, **options: object) -> dict:
        body = {"prompt": tokens[first : first + length], "temperature": 0, **options}
        return json.loads(server.ask("/v1/completions", body))["choices"][0]

    def scores(first: int) -> list[float]:
        return complete(first, WINDOW, max_tokens=1, echo=True, logprobs=1)["logprobs"]["token_logprobs"][1:WINDOW]

    def continuation(first: int) -> list[int]:
        return complete(first, PROMPT, max_tokens=ANSWER, ignore_eos=True, return_token_ids=True)["token_ids"]

    with ThreadPoolExecutor(8) as clients:
        scored = list(itertools.chain.from_iterable(map(scores, range(0, TOKENS, WINDOW))))
        return Answers(scored, list(clients.map(continuation, range(0, TOKENS, PROMPT))))


def _distances(one: Answers, other: Answers) -> tuple[float, float]:
    """Greedy tokens count up to each answer's first difference, after which the two have other contexts."""
    equal = compared = 0
    for pair in zip(one.greedy, other.greedy, strict=True):
        shared = len(list(itertools.takewhile(lambda both: both[0] == both[1], zip(*pair, strict=True))))
        equal, compared = equal + shared, compared + min(shared + 1, ANSWER)
    pairs = zip(one.log_probabilities, other.log_probabilities, strict=True)
    return equal / compared, statistics.fmean(abs(x - y) for x, y in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--engine", choices=_FLAGS, default="vllm")
    parser.add_argument("--against", nargs="+", metavar="BACKEND")
    parser.add_argument("--flags", default="", help="more for the servers")
    options = parser.parse_args()
    engine, flags = servers.ENGINES[options.engine], f"{_FLAGS[options.engine]} {options.flags}".split()
    if not options.folder.exists():
        write_checkpoint(options.folder, options.engine)
    contest.require_gpu()
    text = "".join(topics[name] for name in ("execmodel", "objects", "try", "calls", "function", "import"))
    tokens = transformers.AutoTokenizer.from_pretrained(options.folder)(text).input_ids[:TOKENS]
    with tempfile.TemporaryDirectory() as logs, contextlib.ExitStack() as stack:
        started = {
            name: stack.enter_context(servers.serving(engine, name, str(options.folder), flags, Path(logs)))
            for name in (servers.OURS, *(options.against or _AGAINST[options.engine]))
        }
        answers = {}
        for name, server in started.items():
            server.await_health()
            print(*(line for line in servers.lines_of(server.log) if "mxfp4mm took" in line), end="")
            answers[name] = _answers(server, tokens)
    print(f"\n{machine.headline()}; {MODEL}, experts in MXFP4\n")
    rows = [[name, math.exp(-statistics.fmean(found.log_probabilities))] for name, found in answers.items()]
    print(tabulate(rows, ["", "Perplexity"], "pipe", ".4f"), end="\n\n")
    rows = [
        [" and ".join(pair), *_distances(*map(answers.__getitem__, pair))]
        for pair in itertools.combinations(answers, 2)
    ]
    print(
        tabulate(rows, ["", "Equal greedy tokens", "Mean difference of log-probabilities"], "pipe", ("", ".2%", ".4f"))
    )


if __name__ == "__main__":
    main()
