"""What is read from a function's bytecode, which differs in each release of Python."""

from opdeck.graphs.guards.bytecode import joined, mentions_by_line


def mentions_of(source):
    """Those of the inner function, whose first line after `def` is the source's."""
    namespace = {}
    exec(f"def outer(kept):\n def inner(a, b):\n  {source}\n return inner", namespace)
    return joined(mentions_by_line(namespace["outer"](0).__code__).values())


def test_names():
    found = mentions_of("return torch.nn.f(a.x, kept, key=b.y('text'))")
    assert found.globals == {"torch"} and found.attributes == {"nn", "f", "x", "y"}
    assert not (found.obstacle or found.stores or found.sets_items or found.branches)
    assert "forward" in mentions_of("return super(A, a).forward(b)").attributes


def test_each_line_has_its_own():
    def function(a):
        if a.first:
            return a.second(
                a.third,
            )

    first = function.__code__.co_firstlineno
    lines = mentions_by_line(function.__code__)
    assert [lines[first + n].attributes for n in (1, 2, 3)] == [{"first"}, {"second"}, {"third"}]


def test_stores():
    for source in ("a.x = b", "a.x = 1", "c = b; a.x = c", "a.x, c = b"):
        assert mentions_of(source).stores == [("a", "x")], source
    assert mentions_of("kept.x = b").stores == [("kept", "x")]
    for source in ("a[0] = b", "a[1:] = b", "del a[b]", "a[b] += 1"):
        assert mentions_of(source).sets_items, source


def test_branches():
    for source in ("return a or b", "return a if b else 0", "for c in a: pass"):
        assert mentions_of(source).branches, source


def test_objections():
    for source, obstacle in {
        "a.x += 1": "sets x",
        "a.x.y = b": "sets y",
        "del a.x": "deletes x",
        "global c; c = 1": "sets c",
        "nonlocal kept; kept = 1": "sets kept",
        "import time": "imports time",
        "class C: pass": "defines a class",
    }.items():
        assert mentions_of(source).obstacle == obstacle


def test_getattr_needs_a_literal_name():
    for call in ("(a, 'x')", "(a.f(b), 'x', None)", "(a[0].y, 'x', b.f(a, 'z'))", "(a, 'x', {})"):
        found = mentions_of(f"return getattr{call} + 1")
        assert found.obstacle is None and "x" in found.attributes, call
    computed = ("(a, b)", "(a, 'x' + b)", "(a, f'x{b}')", "(a('x'), b)", "(a, 'x' if b else a)")
    for call in (*computed, "(a, b, 'x')", "(*a, 'x')", "(a, 'x{}'.format(b))", ", a, 'x'"):
        obstacle = mentions_of(f"return getattr{call}").obstacle
        assert obstacle == "calls getattr with a computed name", call
