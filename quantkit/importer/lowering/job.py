"""What the child process is asked for, and what it answers. Both travel as JSON."""

from dataclasses import dataclass, field

# Put after every output. The converter renames the op that makes an output, so this one takes
# the loss in place of the model's last layer, and is then removed. It also stops a fusion.
MARKER = "DeepCopy"
JOB_FILE, ANSWER_FILE, FLATBUFFER_FILE = "job.json", "answer.json", "lowered.tflite"


@dataclass(frozen=True)
class Job:
    path: str
    # "saved_model", "frozen_graph", "keras" or "h5".
    kind: str
    signatures: list[str]
    input_shapes: dict[str, list[int]]
    static: bool
    # Whether to go through `tf.lite`, which is slower to start but the same in every release.
    public_api: bool = False


@dataclass
class Answer:
    # For each signature in order, its inputs and its outputs in order: lowered name to real name.
    names: dict[str, list[dict[str, str]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    needs_public_api: bool = False
