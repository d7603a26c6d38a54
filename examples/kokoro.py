"""Say an English text with Kokoro, into a WAV file.

    python examples/kokoro.py "Hello, world." hello.wav --voice af_heart

Needs the program espeak-ng unless the text is given as phonemes, and huggingface_hub for what is not on disk.
"""

import argparse
import json
import re
import shutil
from collections.abc import Iterator

import numpy as np
from hub import locate
from speak import phonemes, write_wav

import cvdnn_onnx as dnn

RATE = 24_000
MAX_PHONEMES = 510  # the model has 512 positions, and a marker takes one at each end


def phrases(symbols: str) -> Iterator[str]:
    """The sentences. One that is too long for the model is cut between words."""
    for sentence in re.split(r"(?<=[.!?])\s+", symbols):
        yield from re.findall(rf"\S.{{0,{MAX_PHONEMES - 1}}}(?=\s|$)|\S{{{MAX_PHONEMES}}}", sentence)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("output")
    parser.add_argument("--model", default="onnx-community/Kokoro-82M-v1.0-ONNX", help="a hub repository, or its copy")
    parser.add_argument("--voice", default="af_heart", help="a name in the model's voices/, or a .bin file")
    parser.add_argument("--speed", type=float, default=1.0)
    parser.add_argument("--phonemes", action="store_true", help="the text is IPA already")
    args = parser.parse_args()
    if not args.phonemes and not shutil.which("espeak-ng"):
        parser.error("install espeak-ng to turn text into phonemes, or give IPA with --phonemes")
    if not 0.1 <= args.speed <= 10:
        parser.error("--speed must be from 0.1 to 10")

    voice = locate(args.voice if args.voice.endswith(".bin") else f"{args.model}/voices/{args.voice}.bin")
    styles = np.fromfile(voice, "<f4").reshape(-1, 1, 256)  # one for each length of phrase
    ids = json.loads(locate(f"{args.model}/tokenizer.json").read_bytes())["model"]["vocab"]
    language = "en-gb" if voice.name.startswith("b") else "en-us"
    symbols = " ".join(args.text.split()) if args.phonemes else phonemes(args.text, language)
    known = "".join(symbol for symbol in symbols if symbol in ids)
    tokens = [[ids[symbol] for symbol in phrase] for phrase in phrases(known)]
    if not tokens:
        parser.error("the text has nothing to say")

    net = dnn.readNetFromONNX(locate(f"{args.model}/onnx/model.onnx"))
    feeds = [{"input_ids": [[0, *row, 0]], "style": styles[len(row) - 1], "speed": [args.speed]} for row in tokens]
    write_wav(args.output, map(net.forward, feeds), RATE)


if __name__ == "__main__":
    main()
