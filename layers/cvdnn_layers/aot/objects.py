"""Images of one architecture as one position-independent ELF object, whose only visible symbol lists their builds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from cvdnn_layers.aot.image import Image
from cvdnn_layers.aot.layout import BuildRecord, Reference, Word
from cvdnn_layers.base import error
from cvdnn_layers.cpu.launch import LINE_BYTES
from cvdnn_layers.jit import compiler, elf
from cvdnn_layers.jit.background import Background
from cvdnn_layers.jit.cpus import TARGETS

MAX_BLOB_BYTES = 1900 << 20  # a linker must fit the whole program into 2 GiB
_BLOB_SECTION = ".rodata.weights"


def object_file(symbol: str, images: Sequence[Image]) -> bytes:
    """LLVM is given a placeholder for the weights, which as text would take it minutes. They follow its output."""
    blobs = {name: content for image in images for name, content in image.blobs.items()}
    offsets = {}
    size = 0
    for name, content in blobs.items():
        offsets[name] = size
        size += len(content) + _padding(len(content))
    if size > MAX_BLOB_BYTES:
        raise error(f"the weights take {size:,} bytes, but a library can hold at most {MAX_BLOB_BYTES:,}")
    kernels = [text for image in images for text in image.kernels.values()]
    data = "\n".join(_data_module(symbol, images, offsets))
    architecture = TARGETS[images[0].target].architecture
    code = Background(lambda: compiler.library_code([data, *kernels], symbol, architecture)).result()
    code += bytes(_padding(len(code)))
    parts = [elf.with_section_appended(code, _BLOB_SECTION, size)]
    for content in blobs.values():
        parts += content, bytes(_padding(len(content)))
    return b"".join(parts)


def _padding(size: int) -> int:
    return -size % LINE_BYTES


def _data_module(symbol: str, images: Sequence[Image], offsets: Mapping[str, int]) -> Iterator[str]:
    def constant(word: Word) -> str:
        if not isinstance(word, Reference):
            return f"i64 {word}"
        if word.symbol in offsets:
            return f"i64 ptrtoint (ptr getelementptr (i8, ptr @blobs, i64 {offsets[word.symbol]}) to i64)"
        return f"i64 ptrtoint (ptr @{word.symbol} to i64)"

    def definition(name: str, words: Iterable[Word]) -> str:
        constants = list(map(constant, words))
        return f"@{name} = hidden constant [{len(constants)} x i64] [{', '.join(constants)}], align 8"

    yield f'@blobs = hidden constant i8 1, section "{_BLOB_SECTION}", align {LINE_BYTES}'
    for name in chain(*[image.kernels for image in images]):
        yield f"declare void @{name}(i64, i64, i64, i64)"
    for name, words in {name: words for image in images for name, words in image.words.items()}.items():
        yield definition(name, words)
    best_first = sorted(images, key=lambda image: -list(TARGETS).index(image.target))
    end = [0] * len(BuildRecord._fields)
    yield definition(symbol, chain(*[image.build or () for image in best_first], end))
