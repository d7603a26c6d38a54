"""Draw a box around each line of text on a page, with a PP-OCR detector.

    python examples/text_boxes.py PP-OCRv6_det_small.onnx page.png boxes.png

Needs OpenCV, and huggingface_hub for a model that is given by its hub name.
"""

import argparse
from collections.abc import Iterator

import cv2
import numpy as np
from hub import locate

import cvdnn_onnx as dnn

LONGEST_SIDE = 960
STRIDE = 32  # the detector's sizes are multiples of it
TEXT_PIXEL, TEXT_LINE = 0.3, 0.5  # the least probability of a pixel, and the least mean of a line
REGROWTH = 1.6  # the detector marks only the core of each line


def boxes(probabilities: np.ndarray) -> Iterator[np.ndarray]:
    """The four corners of each line."""
    text = (probabilities > TEXT_PIXEL).astype(np.uint8)
    for outline in cv2.findContours(text, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        centre, (width, height), angle = cv2.minAreaRect(outline)
        inside = cv2.fillPoly(np.zeros_like(text), [outline], 1)
        if min(width, height) >= 3 and cv2.mean(probabilities, inside)[0] >= TEXT_LINE:
            growth = REGROWTH * width * height / (width + height)
            yield cv2.boxPoints((centre, (width + growth, height + growth), angle))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the detector: a path, or OWNER/REPOSITORY/PATH on the Hugging Face hub")
    parser.add_argument("page")
    parser.add_argument("output")
    args = parser.parse_args()

    if (page := cv2.imread(args.page)) is None:
        parser.error(f"{args.page} cannot be read as an image")
    sides = np.array(page.shape[1::-1])
    size = STRIDE * np.ceil(sides * min(1, LONGEST_SIDE / sides.max()) / STRIDE).astype(int)

    net = dnn.readNetFromONNX(locate(args.model))
    net.setInput(dnn.blobFromImage(page, 1 / 127.5, size.tolist(), (127.5, 127.5, 127.5)))
    found = [np.int32(np.rint(box * sides / size)) for box in boxes(net.forward()[0, 0])]

    if not cv2.imwrite(args.output, cv2.polylines(page, found, True, (0, 0, 255), 2, cv2.LINE_AA)):
        parser.error(f"{args.output} cannot be written")
    print(f"{len(found)} boxes drawn in {args.output}")


if __name__ == "__main__":
    main()
