"""Find and read each line of text on a page, with PP-OCR's detector and recognizer.

    python examples/text_boxes.py det.onnx page.png boxes.png --recognizer rec.onnx

Needs OpenCV, and huggingface_hub for a model that is given by its hub name.
"""

import argparse

import cv2
import numpy as np
from hub import locate

import cvdnn_onnx as dnn

LONGEST_SIDE = 960
STRIDE = 32  # the detector's sizes are multiples of it
LINE_HEIGHT = 48
PIXELS = {"scale": 1 / 127.5, "mean": (127.5, 127.5, 127.5)}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("detector", help="a path, or OWNER/REPOSITORY/PATH on the Hugging Face hub")
parser.add_argument("page")
parser.add_argument("output")
parser.add_argument("--recognizer", help="likewise, with its characters in its metadata; without it, nothing is read")
args = parser.parse_args()
if (page := cv2.imread(args.page)) is None:
    parser.error(f"{args.page} cannot be read as an image")

sides = np.array(page.shape[1::-1])
detector = dnn.TextDetectionModel_DB(locate(args.detector)).setUnclipRatio(1.6)
detector.setInputParams(size=STRIDE * np.ceil(sides * min(1, LONGEST_SIDE / sides.max()) / STRIDE), **PIXELS)
boxes = sorted(detector.detect(page)[0], key=lambda box: box[:, 1].mean())

if args.recognizer:
    net = dnn.readNetFromONNX(locate(args.recognizer))
    if not (characters := net.getMetadata().get("character")):
        parser.error(f"{args.recognizer} does not list its characters in its metadata")
    reader = dnn.TextRecognitionModel(net).setDecodeType("CTC-greedy").setVocabulary([*characters.split("\n"), " "])
    for box in np.float32(boxes):  # bottom left, top left, top right, bottom right
        width = max(round(LINE_HEIGHT * cv2.norm(box[2] - box[1]) / cv2.norm(box[0] - box[1])), LINE_HEIGHT)
        upright = cv2.getAffineTransform(box[:3], np.float32([[0, LINE_HEIGHT], [0, 0], [width, 0]]))
        reader.setInputParams(size=(width, LINE_HEIGHT), **PIXELS)
        print(reader.recognize(cv2.warpAffine(page, upright, (width, LINE_HEIGHT), borderMode=cv2.BORDER_REPLICATE)))

if not cv2.imwrite(args.output, cv2.polylines(page, boxes, True, (0, 0, 255), 2, cv2.LINE_AA)):
    parser.error(f"{args.output} cannot be written")
print(f"{len(boxes)} boxes drawn in {args.output}")
