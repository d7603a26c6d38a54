"""InferenceSession: onnxruntime's calls, on our Session."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cvdnn_layers.base import Array, error
from cvdnn_layers.ops.sequences import EMPTY
from cvdnn_onnx.guarded import guarded
from cvdnn_onnx.listing import listing
from cvdnn_onnx.onnxruntime import loading
from cvdnn_onnx.onnxruntime.binding import IOBinding
from cvdnn_onnx.onnxruntime.environment import CPU, Providers, warn_of_other_providers
from cvdnn_onnx.onnxruntime.errors import Fail, InvalidArgument, WrongType, WrongValue
from cvdnn_onnx.onnxruntime.labels import labelled
from cvdnn_onnx.onnxruntime.options import RunOptions, SessionOptions, refuse_saving, thread_count
from cvdnn_onnx.onnxruntime.profiling import Recorder
from cvdnn_onnx.onnxruntime.signature import ModelMetadata, NodeArg
from cvdnn_onnx.onnxruntime.values import Intake, OrtValue, Result, as_result
from cvdnn_onnx.runtime.engine import Settings
from cvdnn_onnx.runtime.session import Session
from cvdnn_onnx.runtime.traces import Trace

OutputNames = Sequence[str] | None
Feeds = Mapping[str, object]


class InferenceSession:
    """A model from a path or bytes, ready to run from any number of threads. docs/onnxruntime.md has the rest."""

    @guarded
    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **tuning: object,  # such as disabled_optimizers and enable_fallback
    ) -> None:
        options = SessionOptions() if sess_options is None else sess_options
        if not isinstance(options, SessionOptions):
            raise WrongType(f"sess_options is {options!r}, but must be a cvdnn_onnx.onnxruntime.SessionOptions")
        refuse_saving(options)
        warn_of_other_providers(providers)
        settings = Settings(threads=thread_count(options))
        graph, signature = loading.read(path_or_bytes, options)
        # Libraries read these private fields of onnxruntime's, as insightface does.
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._sess_options = options
        self._providers = [CPU]
        self._provider_options: dict[str, dict[str, str]] = {CPU: {}}
        # Programs subclass this, so the others have names that theirs cannot take.
        self.__signature = signature
        self.__session = Session(graph, settings)
        self.__intakes = {name: Intake(name, kind) for name, kind in signature.input_types.items()}
        self.__required = {name for name in graph.inputs if not self.__intakes[name].is_optional}
        self.__defaults = {name: EMPTY for name in graph.inputs if name not in self.__required}
        self.__outputs = frozenset(graph.outputs)
        self.__recorder = Recorder(options.profile_file_prefix) if options.enable_profiling else None

    @guarded
    def run(self, output_names: OutputNames, input_feed: Feeds, run_options: RunOptions | None = None) -> list[Result]:
        """These outputs, or all for None, from arrays, lists or OrtValues by input name."""
        if isinstance(output_names, str):
            raise WrongType(f"output_names is {output_names!r}, but must be a list of names, or None")
        names = tuple(output_names or self.__session.graph.outputs)
        if not self.__outputs.issuperset(names):
            unknown = next(name for name in names if name not in self.__outputs)
            outputs = listing(self.__session.graph.outputs)
            raise InvalidArgument(f"there is no output {unknown!r}; the outputs are {outputs}")
        feeds = self.__taken(input_feed)
        if run_options is not None and run_options.terminate:
            raise Fail("the run was stopped, since its options' terminate flag is set")
        trace: Trace = []
        start_ns = time.time_ns()
        try:
            results = self.__session.run(feeds, names, trace)
        except error as refusal:
            raise Fail(str(refusal)) from refusal.__cause__
        if recorder := self.__recorder:
            recorder.record(trace, start_ns)
        labels = self.__signature.labels
        return [labelled(name, y, labels[name]) if name in labels else as_result(y) for name, y in zip(names, results)]

    def __taken(self, input_feed: Feeds) -> dict[str, Array]:
        if not self.__required.issubset(input_feed.keys()):
            missing = sorted(self.__required.difference(input_feed.keys()))
            raise WrongValue(f"Required inputs ({missing}) are missing from input feed ({list(input_feed.keys())}).")
        feeds = self.__defaults.copy()
        for name, value in input_feed.items():
            intake = self.__intakes.get(name)
            if intake is None:
                raise InvalidArgument(f"there is no input {name!r}; the inputs are {listing(self.__intakes)}")
            feeds[name] = intake.take(value)
        return feeds

    def run_with_ort_values(
        self, output_names: OutputNames, input_dict_ort_values: Feeds, run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        """As `run`, but it gives OrtValues."""
        results = InferenceSession.run(self, output_names, input_dict_ort_values, run_options)  # not a subclass's
        return list(map(OrtValue, results))

    def run_async(
        self,
        output_names: OutputNames,
        input_feed: Feeds,
        callback: Callable[[list[Result], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on a new thread, which then calls `callback(results, user_data, "")`, or with no results and why."""
        feeds = dict(input_feed)

        def work() -> None:
            try:
                results = InferenceSession.run(self, output_names, feeds, run_options)
            except error as refusal:
                callback([], user_data, str(refusal))
            else:
                callback(results, user_data, "")

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        """A new binding for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Compute the bound outputs from the bound inputs."""
        iobinding.run_on(self, run_options)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no initializer, in declared order."""
        return list(self.__signature.inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in declared order."""
        return list(self.__signature.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The initializers to which `run` may give another value."""
        return list(self.__signature.initializers)

    def get_modelmeta(self) -> ModelMetadata:
        """The model's names, descriptions, version and metadata."""
        return self.__signature.metadata

    def get_session_options(self) -> SessionOptions:
        """The options that it was made with."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """The CPU's alone."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The CPU's provider has none."""
        return dict(self._provider_options)

    @guarded
    def set_providers(self, providers: Providers | None = None, provider_options: object = None) -> None:
        """It warns of any but the CPU's, and changes nothing."""
        warn_of_other_providers(providers)

    def enable_fallback(self) -> None:
        """No effect: there is no other provider to fall back from."""

    def disable_fallback(self) -> None:
        """No effect: there is no other provider to fall back from."""

    def end_profiling(self) -> str:
        """Write what `enable_profiling` has recorded, and stop. It gives the file's name, or "" without a profile."""
        recorder = self.__recorder
        self.__recorder = None
        return recorder.write() if recorder else ""

    def get_profiling_start_time_ns(self) -> int:
        """The time from which the profile's events count, or 0 without a profile."""
        return self.__recorder.start_ns if self.__recorder else 0
