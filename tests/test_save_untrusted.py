"""A file is not trusted: whatever is in it, loading gives a graph of plain ops or a `Refusal`."""

import json
import os
import random
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import nbkit
from nbkit.store import allowed, archive

FIXTURE = Path(__file__).parent / "fixtures" / "graph-v1.nbkit"
BATCH = {"x": torch.linspace(-1, 1, 20).view(5, 4), "y": torch.tensor([0, 1, 2, 1, 0])}
# If this text were ever run as code, it would leave a mark in this process's environment.
PAYLOAD = "__import__('os').environ.update(NBKIT_TEST_RAN='1')"


def member(name):
    with zipfile.ZipFile(FIXTURE) as original:
        return original.read(name)


@pytest.fixture
def document():
    return json.loads(member("graph.json"))


@pytest.fixture
def load(tmp_path):
    """Loads the fixture with another document."""

    def with_document(document, compression=zipfile.ZIP_STORED):
        with zipfile.ZipFile(tmp_path / "changed.nbkit", "w", compression) as changed:
            changed.writestr("graph.json", document if isinstance(document, str) else json.dumps(document))
            changed.writestr("tensors.safetensors", member("tensors.safetensors"))
        return nbkit.load(tmp_path / "changed.nbkit")

    yield with_document
    assert os.environ.pop("NBKIT_TEST_RAN", None) is None


def node(document, op):
    return next(entry for entry in document["nodes"] if entry["op"] == op)


@pytest.mark.parametrize(
    "name",
    """builtins.eval builtins.getattr operator.call torch.load torch.save torch.from_file torch.compile
    torch.Tensor.apply_ torch.Tensor.map_ torch.Tensor.register_hook torch.Tensor.untyped_storage
    torch.Tensor.__reduce_ex__ torch.Tensor.__class__ torch.ops.aten.from_file torch.ops.aten.add.__class__
    torch.ops.aten.save torch.ops.load_library torch.relu.__self__ nbkit.call_method optimizer.__init__
    optimizer.load_state_dict module.apply""".split(),
)
def test_a_function_off_the_list_is_refused(name, document, load):
    node(document, "relu").update(function=name, target=0)
    with pytest.raises(nbkit.Refusal, match="not on the allow-list"):
        load(document)
    node(document, "relu").update(function="nbkit.fails", call={"function": name, "target": 0})
    with pytest.raises(nbkit.Refusal, match="not on the allow-list"):
        load(document)


def test_nothing_on_the_list_takes_a_file_or_a_module_name():
    for op in allowed._ops():
        packet = allowed.function(f"torch.ops.aten.{op}")
        for overload in packet.overloads() if packet else ():
            arguments = {argument.name for argument in getattr(packet, overload)._schema.arguments}
            assert arguments.isdisjoint({"filename", "file", "module"}), op


def relu_becomes(**fields):
    return lambda document: node(document, "relu").update(fields)


def nested(depth):
    return [nested(depth - 1)] if depth else []


CHANGES = {
    "not allowed as a keyword": relu_becomes(kwargs={f"a={PAYLOAD},b": 1}),
    "not a kind of data": relu_becomes(args=[{"optimizer": 0}]),
    "not a dtype": relu_becomes(args=[{"torch": "load"}]),
    "not a device": relu_becomes(args=[{"device": "privateuseone"}]),
    "not allowed as the type": relu_becomes(function="torch.Tensor.type", args=[{"value": 0}, "os.system"]),
    "name of a module's tensor": relu_becomes(function="module.set_attribute", target=0, args=["train", 0]),
    "nested more than 32 deep": relu_becomes(args=nested(40)),
    "entry -1 of a table": relu_becomes(site=-1),
    "not allowed as a `class`": lambda d: d["optimizers"][0].update({"class": "Optimizer"}),
    "in a scheduler's state": lambda d: d["schedulers"][0]["state"]["dict"].append(["get_lr", 1]),
    "out of bounds": lambda d: d["tensors"][0].update(offset=10**6),
    "repeats its elements": lambda d: d["tensors"][0].update(shape=[1 << 40], stride=[0]),
    "used before it is made": lambda d: d["main"]["nodes"].reverse(),
    "version 3 of the file format": lambda d: d.update(version=3),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_bad_document_is_refused_with_the_reason(reason, document, load):
    CHANGES[reason](document)
    with pytest.raises(nbkit.Refusal, match=rf"changed\.nbkit .*{reason}"):
        load(document)


def test_limits_on_size_and_nesting(document, load, monkeypatch):
    with pytest.raises(nbkit.Refusal, match="is compressed"):
        load(" " * 10**7, zipfile.ZIP_DEFLATED)
    with pytest.raises(nbkit.Refusal, match="nested too deeply"):
        load("[" * 10**6)
    monkeypatch.setattr(archive, "LARGEST_DOCUMENT", 1000)
    with pytest.raises(nbkit.Refusal, match="larger than 1,000 bytes"):
        load(document)


def test_other_files_are_refused(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "weights.pt")
    with pytest.raises(nbkit.Refusal, match=r"is not a saved graph: it has no graph\.json"):
        nbkit.load(tmp_path / "weights.pt")
    with pytest.raises(FileNotFoundError):
        nbkit.load(tmp_path / "absent.nbkit")


def test_a_graph_from_a_missing_device_can_be_read_but_not_run(document, load):
    for tensor in document["tensors"]:
        tensor["device"] = "cuda:99"
    graph = load(document)
    assert "cross_entropy" in str(graph)
    with pytest.raises(nbkit.Refusal, match="cuda:99, which this machine lacks"):
        graph.run(BATCH)


def test_damaged_bytes_are_refused_or_change_nothing(tmp_path):
    original, chance, path = FIXTURE.read_bytes(), random.Random(0), tmp_path / "damaged.nbkit"
    expected = nbkit.load(FIXTURE).run(BATCH, "loss")
    for _ in range(200):
        damaged = bytearray(original)
        # The zip's own records are at its two ends.
        at = chance.choice([chance.randrange(len(damaged)), chance.randrange(-150, 50)])
        damaged[at] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged[:at] if chance.random() < 0.2 else damaged)
        try:
            graph = nbkit.load(path)
        except nbkit.Refusal:
            continue
        assert graph.run(BATCH, "loss") == expected


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], (dict, list)):
            yield from places(tree[key])


def test_mutated_documents_never_run_their_text(load, monkeypatch):
    chance, compiled, loaded = random.Random(0), [], 0
    texts = [PAYLOAD, f"'\n{PAYLOAD}\n'", f"x)\r{PAYLOAD}#"]
    others = [None, True, -1, 0, 1, 2, 10**30, 0.5, [], {}, [[]], {"value": 3}, {"tensor": 0}]

    def spying_compile(source, *arguments):
        compiled.append(source)
        return compile(source, *arguments)

    monkeypatch.setattr(sys.modules["nbkit.replay.codegen"], "compile", spying_compile, raising=False)
    for _ in range(300):
        document = json.loads(member("graph.json"))
        parent, key = chance.choice(list(places(document)))
        if isinstance(parent, dict) and chance.random() < 0.3:
            parent[chance.choice(texts)] = parent.pop(key)
        else:
            parent[key] = chance.choice(texts if isinstance(parent[key], str) else others)
        try:
            graph = load(document)
        except nbkit.Refusal:
            continue
        loaded += 1
        str(graph)
        try:
            source = graph.to_python()
            graph.run(BATCH)
        except (nbkit.Refusal, nbkit.NodeError):
            continue
        exec(source, {})
    assert 30 < loaded < 270
    assert compiled
    assert not any("import" in source for source in compiled)
