"""Models of several operators, each with requests to run one after another."""

import numpy as np
from numpy import bool_, float32, int32

from tests.graph.tflite.harness import floats, ints
from tests.graph.tflite.writer import Writer, options

WEIGHTS = floats(3, 3, low=-1, high=1)


def arithmetic(writer, kind, a, b, name=None, **details):
    name = name or f"t{len(writer.tensors)}"
    return writer.apply(kind, [a, b], name, options(kind.title()), **details)


def handle(writer, name):
    table = options("VarHandle", container="", shared_name=name)
    return writer.apply("VAR_HANDLE", [], f"{name} handle", table, dtype="RESOURCE")


def read(writer, resource, name=None):
    return writer.apply("READ_VARIABLE", [resource], name or f"t{len(writer.tensors)}", shape=[3])


def accumulate(writer, resource, x):
    total = arithmetic(writer, "ADD", read(writer, resource), x, shape=[3])
    writer.operator("ASSIGN_VARIABLE", [resource, total], [])


def initialise(writer, **arrays):
    once = writer.subgraph()
    for name, array in arrays.items():
        once.operator("ASSIGN_VARIABLE", [handle(once, name), once.constant(array)], [])
    writer.operator("CALL_ONCE", [], [], options("CallOnce", init_subgraph_index=once.close([])))


def add_if(writer, operands, if_true, if_false, name="y"):
    table = options("If", then_subgraph_index=if_true, else_subgraph_index=if_false)
    return writer.apply("IF", operands, name, table)


def add_while(writer, count, others, turn):
    """A loop that counts down. `turn` takes the body's writer and `others`, and gives their next values."""

    def begin():
        inner, tables = writer.subgraph(), [writer.tensors[index] for index in [count, *others]]
        return inner, [inner.input(f"x{n}", table.type, table.shape) for n, table in enumerate(tables)]

    test, (left, *_) = begin()
    condition = test.close([test.apply("GREATER", [left, test.constant(int32(0))], "again", dtype=bool_)])
    body, (left, *values) = begin()
    fewer = arithmetic(body, "SUB", left, body.constant(int32(1)), dtype=int32)
    table = options(
        "While", cond_subgraph_index=condition, body_subgraph_index=body.close([fewer, *turn(body, *values)])
    )
    outputs = [
        writer.tensor(f"last{n}", writer.tensors[index].type) for n, index in enumerate([count, *others])
    ]
    writer.operator("WHILE", [count, *others], outputs, table)
    return outputs


def choice(writer, condition, x):
    """Either some of x, by an index that the other branch's requests lack, or x twice over."""
    first, second = writer.subgraph(), writer.subgraph()
    (a, index), (b, _) = (
        [each.input("x", float32, [3]), each.input("i", int32, [1])] for each in (first, second)
    )
    some = first.close([first.apply("GATHER", [a, index], "some", options("Gather"))])
    twice = second.close([second.apply("CONCATENATION", [b, b], "twice", options("Concatenation"))])
    return add_if(writer, [condition, x, writer.input("i", int32, [1])], some, twice)


def branches_that_differ_in_shape():
    writer = Writer()
    y = choice(writer, writer.input("flag", bool_, [1]), writer.input("x", float32, [3]))
    requests = [{"flag": bool_([flag]), "x": floats(3), "i": ints(i)} for flag, i in [(1, 2), (0, 9), (1, 0)]]
    return writer.finish([y]), requests


def constant_condition():
    writer = Writer()
    y = choice(writer, writer.constant(bool_([False])), writer.input("x", float32, [3]))
    return writer.finish([y]), [{"x": floats(3), "i": ints(9)}]


def composite():
    writer = Writer()
    inner = writer.subgraph()
    a, b = (inner.input(name, float32, [3]) for name in "ab")
    index = inner.close([arithmetic(inner, "SUB", a, b, shape=[3])])
    table = options(
        "StableHLOComposite",
        name="test.sub",
        decomposition_subgraph_index=index,
        composite_attributes=[0],
        version=1,
    )
    operands = [writer.input("x", float32, [3]), writer.constant(floats(3))]
    return writer.finish([writer.apply("STABLEHLO_COMPOSITE", operands, "y", table, shape=[3])]), [
        {"x": floats(3)}
    ]


def spectrum(shape=(2, 3, 10), lengths=(4, 8)):
    writer = Writer()
    operands = [writer.input("x", float32, shape), writer.constant(ints(*lengths))]
    z = writer.apply("RFFT2D", operands, "z", dtype="COMPLEX64")
    z = writer.apply("RESHAPE", [z, writer.constant(ints(2, -1))], "rows", dtype="COMPLEX64")
    outputs = [writer.apply(kind, [z], kind.lower()) for kind in ("REAL", "IMAG", "COMPLEX_ABS")]
    return writer.finish(outputs), [{"x": floats(*shape)}]


def spectrum_of_rows():
    return spectrum((2, 1, 13), (1, 16))


def counted(*counts, shape=(3,)):
    return [{"count": np.array(count, int32), "x": floats(*shape)} for count in counts]


def loop_with_weights():
    def turn(body, x, weights):
        table = options("FullyConnected")
        return [body.apply("FULLY_CONNECTED", [x, weights], "y", table, shape=[2, 3]), weights]

    writer = Writer()
    count, x = writer.input("count", int32, []), writer.input("x", float32, [2, 3])
    outputs = add_while(writer, count, [x, writer.constant(WEIGHTS)], turn)
    return writer.finish(outputs), counted(3, 0, 1, shape=(2, 3))


def loop_that_grows():
    def turn(body, joined, part):
        return [body.apply("CONCATENATION", [joined, part], "longer", options("Concatenation")), part]

    writer = Writer()
    count, x = writer.input("count", int32, []), writer.input("x", float32, [3])
    _, joined, _ = add_while(writer, count, [x, writer.apply("NEG", [x], "part", shape=[3])], turn)
    return writer.finish([joined]), counted(2, 0, 4)


def nested_loops():
    def inner(body, x):
        return [arithmetic(body, "ADD", x, body.constant(float32([1, 2, 3])), shape=[3])]

    def outer(body, x):
        return add_while(body, body.inputs[0], [x], inner)[1:]

    writer = Writer()
    count, x = writer.input("count", int32, []), writer.input("x", float32, [3])
    return writer.finish(add_while(writer, count, [x], outer)), counted(3, 0)


def running_total():
    """The output is read before the assignment, and `gain` is never assigned again."""
    writer = Writer()
    initialise(writer, total=floats(3), gain=floats(3))
    x, total = writer.input("x", float32, [3]), handle(writer, "total")
    y = arithmetic(writer, "MUL", read(writer, total), read(writer, handle(writer, "gain")), "y")
    accumulate(writer, total, x)
    return writer.finish([y]), [{"x": floats(3)} for _ in range(3)]


def variable_in_a_branch():
    writer = Writer()
    initialise(writer, total=floats(3))
    first, second = writer.subgraph(), writer.subgraph()
    a, b = first.input("x", float32, [3]), second.input("x", float32, [3])
    accumulate(first, handle(first, "total"), a)
    arms = first.close([first.apply("ABS", [a], "y")]), second.close([second.apply("NEG", [b], "y")])
    add_if(writer, [writer.input("flag", bool_, [1]), writer.input("x", float32, [3])], *arms, "unused")
    requests = [{"flag": bool_([flag]), "x": floats(3)} for flag in (1, 0, 1)]
    return writer.finish([read(writer, handle(writer, "total"), "total")]), requests


def handle_passed_into_a_loop():
    def turn(body, resource, x):
        accumulate(body, resource, x)
        return [resource, x]

    writer = Writer()
    initialise(writer, total=floats(3))
    count, x = writer.input("count", int32, []), writer.input("x", float32, [3])
    total = handle(writer, "total")
    add_while(writer, count, [total, x], turn)
    return writer.finish([read(writer, total, "y")]), counted(2, 0, 3)


PROGRAMS = [
    branches_that_differ_in_shape,
    constant_condition,
    composite,
    spectrum,
    spectrum_of_rows,
    loop_with_weights,
    loop_that_grows,
    nested_loops,
    running_total,
    variable_in_a_branch,
    handle_passed_into_a_loop,
]
