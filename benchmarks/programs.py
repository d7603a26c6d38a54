"""Time whole programs, unedited, on their own runtime and on ours: `python benchmarks/programs.py [NAME...]`.

Each runs in a process of its own, with its default threads. It warms up on some inputs, and is then timed on others
that it has not seen, of other sizes too. The inputs are seeded, so the two sides' results are compared as well.

It needs `pip install rapidocr piper-tts faster-whisper ultralytics fastembed`, and fetches a voice and MiniLM from
the Hugging Face hub. `--yolo` names a YOLO detector in ONNX, and `--yunet` the model of cv2.FaceDetectorYN.
"""

import argparse
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
MINILM = "Xenova/all-MiniLM-L6-v2"
WORDS = (
    "the a of and in to was river morning letter window garden quickly seven yellow mountain station before "
    "carried answer between kitchen travelled remember paper harbour evening simple machine question"
).split()
SAMPLE_RATE = 16000
QUIET = {"YOLO_VERBOSE": "false", "YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "ORT_DISABLE_TELEMETRY": "1"}


class Program(NamedTuple):
    make_input: Callable[[Generator], Any]
    run: Callable[[Any], Any]  # gives a text, or an array
    warm_ups: int
    timed_runs: int


def sentence(draw: Generator, most_words: int = 14) -> str:
    return " ".join(draw.choice(WORDS, draw.integers(3, most_words))).capitalize() + "."


def page(draw: Generator) -> np.ndarray:
    import cv2

    height, width = draw.integers((300, 640), (480, 900))
    image = np.full((height, width, 3), 255, np.uint8)
    for baseline in range(50, height - 20, 60):
        cv2.putText(image, sentence(draw, 7), (20, baseline), cv2.FONT_HERSHEY_SIMPLEX, 0.8, (0, 0, 0), 2, cv2.LINE_AA)
    return image


def scene(draw: Generator) -> np.ndarray:
    """Blurred noise, of 640 by 480 pixels."""
    import cv2

    return cv2.resize(draw.integers(0, 256, (30, 40, 3), np.uint8), (640, 480), interpolation=cv2.INTER_CUBIC)


def babble(draw: Generator) -> np.ndarray:
    """From 20 to 40 seconds of vowels and pauses: the harmonics of a gliding pitch, shaped by three formants."""
    pieces = []
    for _ in range(draw.integers(80, 160)):
        length = SAMPLE_RATE // 4
        pitch = np.linspace(*draw.uniform(100, 160, 2), length)
        harmonics = np.arange(1, 25)[:, None]
        formants = draw.uniform((300, 900, 2300), (800, 2200, 3000))
        gains = (1 / (1 + ((harmonics * pitch.mean() - formants) / 90) ** 2)).sum(1, keepdims=True)
        vowel = (gains * np.sin(2 * np.pi * harmonics * pitch.cumsum() / SAMPLE_RATE)).sum(0)
        is_pause = len(pieces) % 16 >= 10
        pieces.append(np.zeros(length) if is_pause else 0.1 * vowel * np.hanning(length))
    return np.concatenate(pieces).astype(np.float32)


def rapidocr(_: argparse.Namespace) -> Program:
    from rapidocr import RapidOCR

    engine = RapidOCR(params={"Global.log_level": "error"})
    return Program(page, lambda image: "\n".join(engine(image).txts), 3, 6)


def piper(_: argparse.Namespace) -> Program:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    repository, path = VOICE
    voice = PiperVoice.load(hf_hub_download(repository, path), hf_hub_download(repository, f"{path}.json"))
    without_noise = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)

    def speak(text: str) -> np.ndarray:
        return np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text, without_noise)])

    return Program(sentence, speak, 8, 16)


def whisper_vad(_: argparse.Namespace) -> Program:
    from faster_whisper.vad import VadOptions, get_speech_timestamps

    def find_speech(audio: np.ndarray) -> np.ndarray:
        spans = get_speech_timestamps(audio, VadOptions(min_silence_duration_ms=500))
        return np.array([(span["start"], span["end"]) for span in spans])

    return Program(babble, find_speech, 3, 10)


def ultralytics(arguments: argparse.Namespace) -> Program:
    from ultralytics import YOLO

    model = YOLO(arguments.yolo, task="detect")
    return Program(scene, lambda image: model(image, verbose=False)[0].boxes.data.numpy(), 4, 20)


def fastembed(_: argparse.Namespace) -> Program:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), dim=384)
    model = TextEmbedding(MINILM)

    def documents(draw: Generator) -> list[str]:
        return [sentence(draw, 60) for _ in range(draw.integers(1, 16))]

    return Program(documents, lambda texts: np.array(list(model.embed(texts))), 8, 16)


def yunet(arguments: argparse.Namespace) -> Program:
    import cv2

    detector = cv2.FaceDetectorYN.create(arguments.yunet, "", (640, 640), 0.6)
    photo = cv2.imread(arguments.photo) if arguments.photo else None

    def frame(draw: Generator) -> np.ndarray:
        picture = scene(draw) if photo is None else photo[draw.integers(40) :, draw.integers(40) :]
        return cv2.resize(picture, (640, 640))

    def detect(image: np.ndarray) -> np.ndarray:
        _, faces = detector.detect(image)
        return np.empty(0) if faces is None else faces

    return Program(frame, detect, 5, 60)


PROGRAMS = {make.__name__: make for make in (rapidocr, piper, whisper_vad, ultralytics, fastembed, yunet)}


def measure(name: str, on_ours: bool, arguments: argparse.Namespace) -> tuple[float, list[Any]]:
    """The mean seconds for a new input, and the results."""
    if on_ours:
        import cvdnn_onnx

        (cvdnn_onnx.install if name == "yunet" else cvdnn_onnx.onnxruntime.install)()
    program = PROGRAMS[name](arguments)
    draw = np.random.default_rng(0)
    for _ in range(0 if arguments.quick else program.warm_ups):
        program.run(program.make_input(draw))
    inputs = [program.make_input(draw) for _ in range(2 if arguments.quick else program.timed_runs)]
    start = time.perf_counter()
    results = [program.run(x) for x in inputs]
    return (time.perf_counter() - start) / len(inputs), results


def in_new_process(name: str, on_ours: bool, arguments: argparse.Namespace) -> tuple[float, list[Any]]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure, name, on_ours, arguments).result()


def agreement(theirs: list[Any], ours: list[Any]) -> str:
    pairs = list(zip(theirs, ours))
    if isinstance(theirs[0], str):
        return f"{sum(a == b for a, b in pairs)} of {len(pairs)} texts equal"
    if unlike := sum(a.shape != b.shape for a, b in pairs):
        return f"{unlike} of {len(pairs)} differ in shape"
    errors = [np.abs(a - b).max() / np.abs(a).max() for a, b in pairs if a.size]
    return f"within {max(errors):.0e} of the largest value" if errors else "all empty"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(PROGRAMS)}")
    parser.add_argument("--yolo", help="without it, ultralytics is left out")
    parser.add_argument("--yunet", help="without it, FaceDetectorYN is left out")
    parser.add_argument("--photo", help="a picture with a face, for YuNet")
    parser.add_argument("--quick", action="store_true", help="two cold runs each, which only compare the results")
    arguments = parser.parse_args()
    os.environ.update(QUIET)
    models = {"ultralytics": arguments.yolo, "yunet": arguments.yunet}
    print("| Program | Its own runtime, ms | Ours, ms | Speed-up | Results |\n|---|--:|--:|--:|---|")
    for name in arguments.names or [name for name in PROGRAMS if models.get(name, True)]:
        their_seconds, theirs = in_new_process(name, False, arguments)
        our_seconds, ours = in_new_process(name, True, arguments)
        times = f"{their_seconds * 1e3:.1f} | {our_seconds * 1e3:.1f} | {their_seconds / our_seconds:.2f}"
        print(f"| {name} | {times} | {agreement(theirs, ours)} |", flush=True)


if __name__ == "__main__":
    main()
