"""Say a text with a piper voice, into a WAV file that grows as the speech is computed.

    python examples/speak.py rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx "Hello." hello.wav

The voice's .onnx.json lies beside it. Needs the program espeak-ng unless the text is given as phonemes, and
huggingface_hub for a voice that is given by its hub name.
"""

import argparse
import json
import re
import shutil
import subprocess
import unicodedata
import wave
from collections.abc import Iterable

import numpy as np
from hub import locate

import cvdnn_onnx as dnn


def phonemes(text: str, language: str) -> str:
    """espeak-ng drops the punctuation, from which the voice takes its pauses, so it gets one clause at a time."""
    command = ["espeak-ng", "-q", "--ipa", "-v", language, "--stdin"]
    spoken = []
    for clause, mark in re.findall(r"(.+?)([,.;:!?]?)(?:(?<=[,.;:!?])\s+|$)", " ".join(text.split())):
        result = subprocess.run(command, input=clause, capture_output=True, encoding="utf-8", check=True)
        spoken.append(" ".join(result.stdout.split()) + mark)
    return " ".join(spoken)


def write_wav(path: str, pieces: Iterable[np.ndarray], rate: int) -> None:
    """The file can be played from the first piece on."""
    with wave.open(path, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        for piece in pieces:
            file.writeframes((np.clip(piece, -1, 1) * 32767).astype(np.int16).tobytes())
            print(f"{file.getnframes() / rate:.1f} s of speech written to {path}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("voice", help="a path, or OWNER/REPOSITORY/PATH on the Hugging Face hub")
    parser.add_argument("text")
    parser.add_argument("output")
    parser.add_argument("--phonemes", action="store_true", help="the text is IPA already")
    parser.add_argument("--speaker", type=int, default=0, help="for a voice that has several")
    args = parser.parse_args()
    if not args.phonemes and not shutil.which("espeak-ng"):
        parser.error("install espeak-ng to turn text into phonemes, or give IPA with --phonemes")

    config = json.loads(locate(f"{args.voice}.json").read_bytes())
    ids = config["phoneme_id_map"]
    symbols = args.text if args.phonemes else phonemes(args.text, config["espeak"]["voice"])
    known = [symbol for symbol in unicodedata.normalize("NFD", symbols) if symbol in ids]
    tokens = [i for symbol in "_".join(["^", *known, "$"]) for i in ids[symbol]]
    scales = [config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
    feeds = {"input": [tokens], "input_lengths": [len(tokens)], "scales": scales}
    if config["num_speakers"] > 1:
        feeds["sid"] = [args.speaker]

    net = dnn.readNetFromONNX(locate(args.voice))
    write_wav(args.output, net.forwardStream(feeds), config["audio"]["sample_rate"])


if __name__ == "__main__":
    main()
