"""Ways to change a model between two solves.

Each is a script that defines `rate()`, which gives 1, and a line after which it gives 2. The model
is u' = rate(), and `p` is the script's, if it has one; then the rate is `rate(p)`.
"""

import pytest

PRELUDE = """
import collections, copy, dataclasses, enum, functools, math, operator, os, sys, types
import numpy as np
import scipy.integrate, scipy.interpolate as si, scipy.sparse as sp
p = None
"""
CLASS = "class A:\n    k = 1.0\n    def get(self): return self.k\na = A()\n"
RECORD = "@dataclasses.dataclass\nclass A:\n    k: float = 1.0\na = A()\n"
MODULE = "m = types.ModuleType('settings'); m.k = 1.0\n"
LINE = "x, y = np.arange(4.0), np.ones(4)\n"

# Here a watch must hold until the change.
SEEN = {
    "global": ("k = 1.0; rate = lambda: k", "k = 2.0"),
    "global's type": ("k = 1.0; rate = lambda: 1.0 + isinstance(k, int)", "k = 1"),
    "shadowed builtin": ("rate = lambda: abs(-1.0)", "abs = lambda x: 2.0"),
    "in a comprehension": ("k = 1.0; rate = lambda: sum(k for _ in [0])", "k = 2.0"),
    "helper": ("h = lambda: 1.0; rate = lambda: h()", "h = lambda: 2.0"),
    "helper's global": ("k = 1.0; h = lambda: k; rate = lambda: h()", "k = 2.0"),
    "helper's code": ("rate = lambda: 1.0", "rate.__code__ = (lambda: 2.0).__code__"),
    "cell": ("rate = (lambda k: lambda: k)(1.0)", "rate.__closure__[0].cell_contents = 2.0"),
    "default": ("rate = lambda k=1.0: k", "rate.__defaults__ = (2.0,)"),
    "mutable default": ("v = [1.0]; rate = lambda k=v: k[0]", "v[0] = 2.0"),
    "keyword default": ("rate = lambda *, k=1.0: k", "rate.__kwdefaults__['k'] = 2.0"),
    "function attribute": ("rate = lambda: rate.k; rate.k = 1.0", "rate.k = 2.0"),
    "new function attribute": ("rate = lambda: getattr(rate, 'k', 1.0)", "rate.k = 2.0"),
    "partial": ("rate = functools.partial(lambda k: k, k=1.0)", "rate.keywords['k'] = 2.0"),
    "cached helper": (
        "k = 1.0; rate = functools.cache(lambda: k)",
        "k = 2.0; rate.cache_clear()",
    ),
    "list": ("v = [1.0]; rate = lambda: v[0]", "v[0] = 2.0"),
    "longer list": ("v = [1.0]; rate = lambda: sum(v)", "v.append(1.0)"),
    "shorter list": ("v = [2.0, -1.0]; rate = lambda: sum(v)", "v.pop()"),
    "sign of zero": ("v = [0.0]; rate = lambda: 1.5 - math.copysign(0.5, v[0])", "v[0] = -0.0"),
    "nested": ("v = ({'a': [np.ones(1)]},); rate = lambda: v[0]['a'][0][0]", "v[0]['a'][0] += 1"),
    "new key": ("d = {}; rate = lambda: d.get('k', 1.0)", "d['k'] = 2.0"),
    "order of keys": ("d = {1.0: 0, 2.0: 0}; rate = lambda: next(iter(d))", "d[1.0] = d.pop(1.0)"),
    "ordered dict": (
        "d = collections.OrderedDict(a=1.0, b=2.0); rate = lambda: list(d.values())[0]",
        "d.move_to_end('a')",
    ),
    "bound method": ("d = {0: 1.0}; get = d.get; rate = lambda: get(0)", "d[0] = 2.0"),
    "set": ("s = {1}; rate = lambda: len(s)", "s.add(2)"),
    "deque": ("q = collections.deque([1.0, 2.0]); rate = lambda: q[0]", "q.rotate()"),
    "array": ("v = np.ones(3); rate = lambda: v[1]", "v[1] = 2"),
    "array's base": ("b = np.ones(4); v = b[::2]; rate = lambda: v.mean()", "b[2] = 3"),
    "beyond a view": ("b = np.ones(2); v = b[:1]; rate = lambda: v.base[1]", "b[1] = 2"),
    "array's shape": ("v = np.ones((1, 2)); rate = lambda: len(v)", "v.resize(2, 1)"),
    "array of objects": ("v = np.array([{0: 1.0}]); rate = lambda: v[0][0]", "v[0][0] = 2.0"),
    "structured array": ("v = np.ones(1, [('k', float)]); rate = lambda: v['k'][0]", "v['k'] = 2"),
    "namespace": ("n = types.SimpleNamespace(k=1.0); rate = lambda: n.k", "n.k = 2.0"),
    "namedtuple": (
        "n = collections.namedtuple('N', 'v')([1.0]); rate = lambda: n.v[0]",
        "n.v[0] = 2.0",
    ),
    "module": (MODULE + "rate = lambda: m.k", "m.k = 2.0"),
    "passed module": (MODULE + "rate = lambda m=m: m.k", "m.k = 2.0"),
    "chosen module": (
        MODULE + "n = types.ModuleType('n'); n.k = 0.0; rate = lambda: (m if 1 + n.k else n).k",
        "m.k = 2.0",
    ),
    "local import": (
        MODULE + "sys.modules['knobs'] = m\ndef rate():\n    from knobs import k\n    return k",
        "m.k = 2.0",
    ),
    "class attribute": (CLASS + "rate = lambda: A.k", "A.k = 2.0"),
    "through an instance": (CLASS + "rate = a.get", "A.k = 2.0"),
    "hidden by the instance": (CLASS + "rate = a.get", "a.k = 2.0"),
    "instance's dict": (CLASS + "a.k = 1.0; rate = a.get", "a.__dict__ = {'k': 2.0}"),
    "method": (CLASS + "rate = lambda: a.get()", "A.get = lambda self: 2.0"),
    "base class": (CLASS + "class B(A): pass\nrate = B().get", "A.k = 2.0"),
    "override": (CLASS + "class B(A): pass\nrate = B().get", "B.k = 2.0"),
    "instance's class": (CLASS + "class B(A): k = 2.0\nrate = a.get", "a.__class__ = B"),
    "property": (CLASS + "g = 1.0; A.k = property(lambda _: g); rate = a.get", "g = 2.0"),
    "special method": (
        CLASS + "g = 1.0; A.__float__ = lambda _: g; rate = lambda: float(a)",
        "g = 2.0",
    ),
    "callable object": (CLASS + "A.__call__ = A.get; rate = a", "a.k = 2.0"),
    "constructor": (
        "g = 1.0\nclass A:\n    def __init__(self): self.k = g\nrate = lambda: A().k",
        "g = 2.0",
    ),
    "made class": (
        "A = dataclasses.make_dataclass('A', [], namespace={'k': 1.0}); rate = lambda: A.k",
        "A.k = 2.0",
    ),
    "cached property": (
        "class A:\n    k = functools.cached_property(lambda _: 1.0)\na = A(); rate = lambda: a.k",
        "a.k = 2.0",
    ),
    "slots": ("class A: __slots__ = ('k',)\na = A(); a.k = 1.0; rate = lambda: a.k", "a.k = 2.0"),
    "__getattr__": (
        "d = {'k': 1.0}\nclass A:\n    def __getattr__(self, name):\n"
        "        if name in d: return d[name]\n        raise AttributeError(name)\n"
        "a = A(); rate = lambda: a.k",
        "d['k'] = 2.0",
    ),
    "getattr": (CLASS + "rate = lambda: getattr(a, 'K'.lower())", "a.k = 2.0"),
    "vars": (CLASS + "a.x = 1.0; rate = lambda: sum(vars(a).values())", "a.y = 1.0"),
    "dataclass": (RECORD + "rate = lambda: a.k", "a.k = 2.0"),
    "frozen dataclass": (
        "@dataclasses.dataclass(frozen=True, slots=True)\nclass A:\n    v: list\n"
        "a = A([1.0]); rate = lambda: dataclasses.replace(a).v[0]",
        "a.v[0] = 2.0",
    ),
    "format": (CLASS + "rate = lambda: float('{0.k}'.format(a))", "a.k = 2.0"),
    "enum": ("E = enum.Enum('E', 'a b'); e = E.a; rate = lambda: e.value", "e = E.b"),
    "subclass of dict": (
        "class D(dict):\n    def __missing__(self, key): return g\n"
        "g = 1.0; d = D(); rate = lambda: d['k']",
        "g = 2.0",
    ),
    "native callback": (
        "k = 1.0; rate = lambda: scipy.integrate.quad(lambda x: k, 0, 1)[0]",
        "k = 2.0",
    ),
    "vectorized": ("k = 1.0; v = np.vectorize(lambda x: k); rate = lambda: v(0.0)", "k = 2.0"),
    "np.interp": (LINE + "rate = lambda: np.interp(0.5, x, y)", "y *= 2"),
    "spline": (LINE + "s = si.CubicSpline(x, y); rate = lambda: s(0.5)", "s.c[-1] = 2"),
    "B-spline": (LINE + "s = si.make_interp_spline(x, y); rate = lambda: s(0.5)", "s.c[:] = 2"),
    "interp1d": (LINE + "s = si.interp1d(x, y); rate = lambda: s(0.5)", "s.y[:] = 2"),
    "polynomial": ("q = np.poly1d([1.0]); rate = lambda: q(0.5)", "q[0] = 2"),
    "sparse": ("m = sp.csr_array([[1.0]]); rate = lambda: (m @ np.ones(1))[0]", "m.data *= 2"),
    "DataFrame": ("d = pd.DataFrame({'k': [1.0]}); rate = lambda: d.k[0]", "d.loc[0, 'k'] = 2.0"),
    "DataFrame's labels": (
        "d = pd.DataFrame({'a': [1.0], 'b': [2.0]}); rate = lambda: d['a'][0]",
        "d.columns = ['b', 'a']",
    ),
    "Series": ("s = pd.Series({'k': 1.0}); rate = lambda: s['k']", "s['k'] = 2.0"),
    "function in p": ("k = 1.0; p = {'h': lambda: k}; rate = lambda p: p['h']()", "k = 2.0"),
    "class of p": (CLASS + "p = a; a.x = 0.0; rate = lambda p: p.get()", "A.k = 2.0"),
}
# These change an object in p, which de.jit must see too.
IN_P = {
    "spline in p": (
        LINE + "p = [si.CubicSpline(x, y)]; rate = lambda p: p[0](0.5)",
        "p[0].c[-1] = 2",
    ),
    "sparse in p": ("p = sp.csr_array([[1.0]]); rate = lambda p: p.sum()", "p.data *= 2"),
    "set in p": ("p = {'on': {'a'}}; rate = lambda p: len(p['on'])", "p['on'].add('b')"),
    "DataFrame in p": ("p = pd.DataFrame({'k': [1.0]}); rate = lambda p: p.k[0]", "p['k'] = 2.0"),
}
# Here it may give up from the start.
UNSEEN = {
    "file": (
        "np.savetxt(path, [1.0]); rate = lambda: np.loadtxt(path)",
        "np.savetxt(path, [2.0])",
    ),
    "open": (
        "path.write_text('1')\ndef rate():\n    with open(path) as file: return float(file.read())",
        "path.write_text('2')",
    ),
    "file by name": (
        "name = str(path); np.savetxt(name, [1.0]); rate = lambda: np.genfromtxt(name)",
        "np.savetxt(name, [2.0])",
    ),
    "environment": (
        "os.environ['RATE'] = '1'; rate = lambda: float(os.getenv('RATE'))",
        "os.environ['RATE'] = '2'",
    ),
    "eval": ("k = 1.0; rate = lambda: eval('k')", "k = 2.0"),
    "globals": ("k = 1.0; rate = lambda: globals()['k']", "k = 2.0"),
    "__globals__": ("k = 1.0; rate = lambda: rate.__globals__['k']", "k = 2.0"),
    "getattr of a module": (MODULE + "rate = lambda: getattr(m, 'k')", "m.k = 2.0"),
    "module's __getattr__": (
        MODULE + "g = 1.0; m.__getattr__ = lambda name: g; rate = lambda: m.other",
        "g = 2.0",
    ),
    "frompyfunc": ("k = 1.0; v = np.frompyfunc(lambda x: k, 1, 1); rate = lambda: v(0)", "k = 2.0"),
    "attrgetter": (CLASS + "get = operator.attrgetter('k'); rate = lambda: get(a)", "a.k = 2.0"),
    "astuple": (RECORD + "rate = lambda: dataclasses.astuple(a)[0]", "a.k = 2.0"),
    "buffer": ("v = bytearray([1]); rate = lambda: v[0]", "v[0] = 2"),
    "large array": ("v = np.ones(2**21); rate = lambda: v[5]", "v[5] = 2"),
    "tensor": ("v = torch.ones(1); rate = lambda: float(v[0])", "v[0] = 2"),
}


def model(script, change, path):
    """f, p, and a function that makes the change."""
    scope = {"__name__": "script", "path": path}
    for name, library in (("pd", "pandas"), ("torch", "torch")):
        if f" {name}." in script:
            scope[name] = pytest.importorskip(library)
    call = "f = lambda u, p, t: (rate() if p is None else rate(p)) + 0 * u"
    exec(f"{PRELUDE}\n{script}\n{call}", scope)
    return scope["f"], scope["p"], lambda: exec(change, scope)
