"""The networks that come with their trained weights. Each function gives a model and its inputs."""

import json
from importlib.metadata import distribution
from pathlib import Path

import cv2
import numpy as np
import onnx
from engines import Feeds
from huggingface_hub import hf_hub_download

Case = tuple[onnx.ModelProto, Feeds]
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps."


def _ppocr(file: str, height: int, width: int) -> Case:
    """RapidOCR's export, on lines of print."""
    paper = np.full((height, width, 3), 235, np.uint8)
    for line, baseline in enumerate(range(34, height, 80)):
        cv2.putText(paper, f"Chapter {line + 1}, page 27", (6, baseline), cv2.FONT_HERSHEY_SIMPLEX, 0.9, (30,) * 3, 2)
    model = onnx.load(str(distribution("rapidocr").locate_file(f"rapidocr/models/{file}")))
    return model, {"x": cv2.dnn.blobFromImage(paper, 1 / 127.5, mean=(127.5,) * 3)}


def piper() -> Case:
    settings = Path(hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")).read_text(encoding="utf-8")
    numbers = json.loads(settings)["phoneme_id_map"]
    ids = np.int64([numbers[symbol][0] for symbol in "_".join(f"^{PHONEMES}$")])
    no_noise = np.float32([0, 1, 0])
    feeds = {"input": ids[None], "input_lengths": np.int64([ids.size]), "scales": no_noise}
    return onnx.load(hf_hub_download("rhasspy/piper-voices", VOICE)), feeds


def piper_decoder() -> Case:
    """The voice's vocoder alone."""
    model, _ = piper()
    nodes = [node for node in model.graph.node if node.name.startswith("/dec/")]
    latent = next(node.input[0] for node in nodes if node.op_type == "Conv")
    audio = nodes[-1].output[0]
    del model.graph.value_info[:]
    for name, channels, length in (latent, 192, "frames"), (audio, 1, "samples"):
        declared = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, channels, length])
        model.graph.value_info.append(declared)
    decoder = onnx.utils.Extractor(model).extract_model([latent], [audio])
    next(node for node in decoder.graph.node if latent in node.input).input[0] = "latent"
    decoder.graph.input[0].name = "latent"  # np.savez would read the slashes in its name as folders
    return decoder, {"latent": np.random.default_rng(0).standard_normal((1, 192, 200), np.float32)}


def minilm() -> Case:
    """all-MiniLM-L6-v2, on a query of 16 tokens."""
    words = np.random.default_rng(0).integers(2000, 8000, 14)
    ids = np.int64([[101, *words, 102]])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), feeds


DECODERS = {
    "piper": piper,
    "piper_decoder": piper_decoder,
    "ppocrv6_det": lambda: _ppocr("PP-OCRv6_det_small.onnx", 640, 640),
    "ppocrv6_rec": lambda: _ppocr("PP-OCRv6_rec_small.onnx", 48, 320),
}
EVERYDAY = {"minilm": minilm}
