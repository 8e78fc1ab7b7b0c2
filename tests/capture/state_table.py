"""A table of the ways in which Python state can reach a jitted step, for `test_state.py`.

Each row has three pieces of source text: a set-up, an expression that the step reads, and a change to the state. The
change runs between calls, and `n` is a different number each time. If the change is None, merely evaluating the
expression changes the state.
"""

PRELUDE = """
import abc, argparse, array, collections, configparser, contextlib, contextvars, ctypes, dataclasses, decimal, enum
import fractions, functools, heapq, io, itertools, json, math, operator, os, pathlib, queue, random, statistics, sys
import threading, types, typing, weakref
import numpy as np, minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F
class Box: pass
box = Box()
box.gain = 2.0
def module(name, source):
    patch.setitem(sys.modules, name, types.ModuleType(name))
    exec(source, vars(sys.modules[name]))
    return sys.modules[name]
"""
_METHOD = "class A:\n  def gain(self): return 2.0\na = A()"
_INHERITED = "class Base: gain = 2.0\nclass Sub(Base): pass\ns = Sub()"
_CELL = "def make():\n  g = 2.0\n  def get(): return g\n  def put(v):\n    nonlocal g; g = v\n  return get, put\n"
_LAYER = "class Net(nn.Module):\n  gain = 2.0\n  def forward(self, x): return x * self.gain\nnet = Net()"
_LINEAR = "net = nn.Sequential(nn.Linear(1, 1), nn.ReLU()); net[0].weight.assign(1); net[0].bias.assign(1)"

# Guards cover this state, so one trace is replayed for as long as the state does not change.
GUARDED = [
    # Variables
    ("g = 2.0", "g", "g = n"),
    ("g = 2", "g", "g = int(n)"),
    ("g = 0.0", "math.copysign(1, g)", "g = -g"),
    ("g = '2'", "float(g)", "g = str(n)"),
    ("g = np.float32(2)", "g", "g = np.float32(n)"),
    ("g = True", "2 if g else 3", "g = not g"),
    ("g = fractions.Fraction(2)", "float(g)", "g = fractions.Fraction(int(n))"),
    ("g = 2.0\ndef helper(): return g", "helper()", "g = n"),
    ("g = 2.0", "sum(g for _ in range(2))", "g = n"),
    ("g = 2.0", "(lambda: g)()", "g = n"),
    (_CELL + "get, put = make()", "get()", "put(n)"),
    ("", "abs(-2.0)", "abs = lambda _: n"),
    ("def get():\n  try: return late\n  except NameError: return 2.0", "get()", "late = n"),
    # Containers
    ("d = {'a': 2.0}", "d['a']", "d['a'] = n"),
    ("d = {}", "d.get('a', 2.0)", "d['a'] = n"),
    ("d = {'a': {'b': [2.0]}}", "d['a']['b'][0]", "d['a']['b'][0] = n"),
    ("d = {'a': 2.0}", "sum(d.values())", "d[n] = n"),
    ("d = {'a': 2.0}", "len(d)", "d[n] = n"),
    ("d = {'a': 2.0}; v = d.values()", "sum(v)", "d['a'] = n"),
    ("d = {'a': 2.0}; get = d.get", "get('a')", "d['a'] = n"),
    ("d = {'a': 2.0}; p = types.MappingProxyType(d)", "p['a']", "d['a'] = n"),
    ("d = {'g': 2.0}", "(lambda g: g)(**d)", "d['g'] = n"),
    ("d = {box: 1}", "next(iter(d)).gain", "box.gain = n"),
    ("pairs = [('a', 2.0)]", "dict(pairs)['a']", "pairs.append(('a', n))"),
    ("l = [2.0]", "l[-1]", "l.append(n)"),
    ("l = [2.0, 1.0]", "l[0]", "l.reverse()"),
    ("t = ([2.0],)", "t[0][0]", "t[0][0] = n"),
    ("h = [9.0]", "h[0]", "heapq.heappush(h, 9 - n)"),
    ("s = {2.0}", "max(s)", "s.add(n)"),
    ("s = frozenset([box])", "sum(b.gain for b in s)", "box.gain = n"),
    ("d = collections.deque([2.0], 1)", "d[0]", "d.append(n)"),
    ("d = collections.OrderedDict(a=2.0, b=3.0)", "next(iter(d.values()))", "d.move_to_end(next(iter(d)))"),
    ("d = collections.defaultdict(float, a=2.0)", "d['a']", "d['a'] = n"),
    ("d = collections.Counter(a=2)", "d['a'] + d['b']", "d['b'] += 1"),
    ("m = {}; d = collections.ChainMap(m, {'a': 2.0})", "d['a']", "m['a'] = n"),
    ("d = collections.UserDict(a=2.0)", "d['a']", "d['a'] = n"),
    ("l = collections.UserList([2.0])", "l[0]", "l[0] = n"),
    ("s = collections.UserString('2')", "float(s)", "s.data = str(n)"),
    ("p = collections.namedtuple('P', 'b')(box)", "p.b.gain", "box.gain = n"),
    ("class D(dict): __getattr__ = dict.__getitem__\nd = D(a=2.0)", "d.a", "d['a'] = n"),
    ("class D(dict):\n  def __missing__(self, key): return box.gain\nd = D()", "d['a']", "box.gain = n"),
    ("class L(list): pass\nl = L(); l.gain = 2.0", "l.gain", "l.gain = n"),
    ("b = bytearray([2])", "b[0]", "b[0] = int(n)"),
    ("b = bytearray([2]); v = memoryview(b)", "v[0]", "b[0] = int(n)"),
    ("a = array.array('d', [2])", "a[0]", "a[0] = n"),
    ("c = ctypes.c_double(2)", "c.value", "c.value = n"),
    ("c = (ctypes.c_double * 1)(2)", "c[0]", "c[0] = n"),
    ("r = weakref.ref(box)", "r().gain", "box.gain = n"),
    ("w = weakref.WeakValueDictionary(a=box)", "w['a'].gain", "box.gain = n"),
    # Objects
    ("", "box.gain", "box.gain = n"),
    ("", "box.gain", "box.__dict__['gain'] = n"),
    ("", "box.gain", "box.__dict__ = {'gain': n}"),
    ("", "getattr(box, 'late', 2.0)", "box.late = n"),
    ("", "2 + hasattr(box, 'gain')", "del box.gain"),
    ("name = 'gain'", "getattr(box, name)", "box.gain = n"),
    ("", "getattr(box, 'ga' + 'in'.lower())", "box.gain = n"),
    ("", "vars(box)['gain']", "box.gain = n"),
    ("get = operator.attrgetter('gain')", "get(box)", "box.gain = n"),
    ("", "float('{0.gain}'.format(box))", "box.gain = n"),
    ("text = '{0.gain}'", "float(text.format(box))", "box.gain = n"),
    ("", "box.gain", "box.__dict__.clear(); Box.gain = n"),
    (_INHERITED + "; s.old = 1", "s.gain", "vars(s).pop('old', 0); s.gain = n"),
    ("", "float(f'{box.gain}')", "box.gain = n"),
    ("def get():\n  match box:\n    case Box(gain=g): return g", "get()", "box.gain = n"),
    ("def get(b): return b.gain", "get(box)", "box.gain = n"),
    ("a = argparse.Namespace(lr=2.0)", "a.lr", "a.lr = n"),
    ("a = argparse.Namespace(lr=2.0)", "'lr' in a", "vars(a).pop('lr', None)"),
    ("a = types.SimpleNamespace(lr=2.0)", "a.lr", "a.lr = n"),
    ("a = types.SimpleNamespace(lr=2.0)", "len(repr(a))", "a.lr = 10**n"),
    ("c = dataclasses.make_dataclass('C', ['g'])(2.0)", "c.g", "c.g = n"),
    ("c = dataclasses.make_dataclass('C', ['g'])(2.0)", "mg.tree.leaves(c)[0]", "c.g = n"),
    ("c = dataclasses.make_dataclass('C', ['g'], slots=True)(2.0)", "c.g", "c.g = n"),
    ("c = dataclasses.make_dataclass('C', ['g'], frozen=True)(2.0)", "c.g", "object.__setattr__(c, 'g', n)"),
    ("class S: __slots__ = 'g'\ns = S()", "getattr(s, 'g', 2.0)", "s.g = n"),
    ("class E(enum.Enum): A = [2.0]", "E.A.value[0]", "E.A.value[0] = n"),
    ("class P:\n  def __init__(self): self.__g = 2.0\n  def g(self): return self.__g\np = P()", "p.g()", "p._P__g = n"),
    # Classes and descriptors
    (_INHERITED, "s.gain", "Base.gain = n"),
    (_INHERITED, "s.gain", "Sub.gain = n"),
    (_INHERITED, "Sub.gain", "Sub.gain = n"),
    (_INHERITED, "s.gain", "s.gain = n"),
    (_INHERITED, "Sub().gain", "Base.gain = n"),
    (_INHERITED, "s.gain", "s.__class__ = type('Other', (Base,), {'gain': n})"),
    (_INHERITED, "s.gain", "Sub.__bases__ = (type('Other', (Base,), {'gain': n}),)"),
    ("class Meta(type): gain = 2.0\nclass C(metaclass=Meta): pass", "C.gain", "Meta.gain = n"),
    (_METHOD + "\nclass B(A):\n  def gain(self): return super().gain()\nb = B()", "b.gain()", "A.gain = lambda _: n"),
    ("class P:\n  gain = property(lambda self: box.gain)\np = P()", "p.gain", "box.gain = n"),
    ("class D:\n  def __get__(self, *_): return self.g\nd = D(); d.g = 2.0; Box.late = d", "box.late", "d.g = n"),
    ("class G:\n  def __getattr__(self, name): return box.gain\ng = G()", "g.anything", "box.gain = n"),
    ("class G:\n  def __getitem__(self, i): return self.g\ng = G(); g.g = 2.0", "g[0]", "g.g = n"),
    ("class G:\n  def __float__(self): return 2.0\ng = G()", "float(g)", "G.__float__ = lambda _: n"),
    ("", "2 if box else 3", "Box.__bool__ = lambda _: False"),
    ("class C:\n  g = 2.0\n  @classmethod\n  def get(cls): return cls.g", "C.get()", "C.g = n"),
    ("class C:\n  @functools.cached_property\n  def g(self): return 2.0\nc = C(); c.g", "c.g", "c.g = n"),
    # Code
    ("def f(): return 2.0", "f()", "f = lambda: n"),
    ("def f(): return 2.0", "f()", "f.__code__ = eval(f'lambda: {n}').__code__"),
    ("def f(g=2.0): return g", "f()", "f.__defaults__ = (n,)"),
    ("def f(*, g=2.0): return g", "f()", "f.__kwdefaults__['g'] = n"),
    ("def f(g=[2.0]): return g[0]", "f()", "f.__defaults__[0][0] = n"),
    ("def f(): return f.gain\nf.gain = 2.0", "f()", "f.gain = n"),
    (_METHOD, "a.gain()", "A.gain = lambda self: n"),
    (_METHOD, "a.gain()", "a.gain = lambda: n"),
    ("p = functools.partial(lambda g: g, g=2.0)", "p()", "p.keywords['g'] = n"),
    ("@contextlib.contextmanager\ndef c(): yield box.gain\ndef f():\n  with c() as g: return g", "f()", "box.gain = n"),
    ("f = mg.no_grad()(lambda: box.gain)", "f()", "box.gain = n"),
    ("f = mg.jit(lambda: box.gain)", "f()", "box.gain = n"),
    ("f = functools.cache(lambda: box.gain); f()", "f()", "box.gain = n; f.cache_clear(); f()"),
    # Modules
    ("m = module('a_setting', 'gain = 2.0')", "m.gain", "m.gain = n"),
    ("m = module('a_helper', 'g = 2.0\\ndef f(): return g')", "m.f()", "m.g = n"),
    ("m = module('a_late', 'g = 2.0')\ndef f():\n  from a_late import g\n  return g", "f()", "m.g = n"),
    ("m = module('a_lazy', 'g = 2.0\\ndef __getattr__(name): return g')", "m.other", "m.g = n"),
    ("m = module('a_listed', 'g = 2.0'); l = [m]", "l[0].g", "m.g = n"),
    ("", "math.tau", "patch.setattr(math, 'tau', n)"),
    ("import os; os.environ['A_GAIN'] = '2'", "float(os.environ['A_GAIN'])", "os.environ['A_GAIN'] = str(n)"),
    ("os.environ.pop('B_GAIN', None)", "float(os.getenv('B_GAIN', 2))", "os.environ['B_GAIN'] = str(n)"),
    # NumPy
    ("a = np.full(1, 2.0)", "a", "a[0] = n"),
    ("a = np.full(1, 2.0)", "a[0] / 255", "a[0] = n"),
    ("a = np.full(1 << 20, 2, np.uint8)", "(a / 255)[-1]", "a[-1] = n"),
    ("a = np.full((2, 2), 2.0); v = a.T[::-1]", "v[0, 0]", "a[0, 1] = n"),
    ("a = np.zeros(6)", "a.shape[0]", "a.shape = (int(n) // 2, -1)"),
    ("a = np.zeros(1, [('g', float)])", "a['g']", "a['g'] = n"),
    # minigrad's own
    ("t = mg.tensor(2.0)", "t", "t.assign(n)"),
    ("t = mg.tensor(2.0)", "t", "t = mg.tensor(n)"),
    ("t = mg.tensor(2.0)", "2 + t.requires_grad", "t.requires_grad = not t.requires_grad"),
    ("t = mg.arange(3.0); m = t > 1", "t[m].sum()", "m.assign(~m)"),
    (_LAYER, "net(x)", "net.gain = n"),
    (_LAYER, "net(x)", "vars(net)['gain'] = n"),
    (_LAYER, "net(x)", "Net.forward = lambda self, x: x * n"),
    (_LAYER, "net(x)", "net.forward = lambda x: x * n"),
    (_LAYER, "net(x)", "net.register_forward_hook(lambda m, args, out: out + 1)"),
    (_LINEAR, "net(x)", "patch.setattr(nn.ReLU, 'forward', lambda self, x: x * n)"),
    (_LINEAR, "net(x)", "net.append(nn.Tanh())"),
    (_LINEAR, "net(x)", "net[0].bias = nn.Parameter([n])"),
    (_LINEAR, "len(list(net.parameters()))", "setattr(net, f'p{int(n)}', nn.Parameter([n]))"),
    (
        "net = nn.RNNCell(1, 1, False, 'relu'); del net.weight_ih; net.weight_ih = mg.ones((1, 1))",
        "net(x)",
        "net.weight_ih = mg.full((1, 1), n)",
    ),
    ("s = optim.schedules.reduce_on_plateau(2.0, patience=0); s.step(0)", "s.lr", "s.step(1)"),
    ("net = nn.LeakyReLU(0.5)", "net(-x)", "net.negative_slope = n"),
    ("class Net(nn.LeakyReLU): pass\nnet = Net(0.5)", "net(-x)", "net.negative_slope = n"),
    ("", "F.relu(x)", "patch.setattr(F, 'relu', lambda x: x * n)"),
    ("", "x.relu()", "patch.setattr(mg.Tensor, 'relu', lambda x: x * n, raising=False)"),
    ("opt = optim.SGD([mg.ones(1, requires_grad=True)], 2.0)", "opt.lr", "opt.lr = n"),
    ("opt = optim.SGD([mg.ones(1, requires_grad=True)], 2.0)", "opt.config.momentum", "opt.with_momentum(1 / n)"),
    ("s = optim.schedules.exponential(2.0, 0.5)", "s(1)", "s = optim.schedules.exponential(n, 0.5)"),
]

# For this state, the step's Python has to run on every call.
NOT_REPLAYABLE = [
    # State that the step changes
    ("k = 0\ndef f():\n  global k; k += 1\n  return min(k / 4, 1)", "f()", None),
    ("def f():\n  box.gain *= 0.5\n  return box.gain", "f()", None),
    ("def f():\n  Box.k = getattr(Box, 'k', 0) + 1\n  return Box.k", "f()", None),
    ("def f(seen=[]):\n  seen.append(1)\n  return len(seen)", "f()", None),
    (_CELL + "get, put = make()", "put(get() + 1) or get()", None),
    ("seen = []", "seen.append(x * 1) or mg.stack(seen).sum()", None),
    ("box.h = mg.zeros(1)\ndef f(x):\n  box.h = box.h + x\n  return box.h", "f(x)", None),
    ("d = {}\ndef f(x):\n  d['h'] = d.get('h', 0) + x\n  return d['h']", "f(x)", None),
    ("l = list(range(9))", "l.pop()", None),
    ("d = collections.deque(range(9))", "d.rotate() or d[0]", None),
    ("c = collections.Counter()", "c.update('a') or c['a']", None),
    ("a = np.zeros(1)", "np.add(a, 1, out=a)", None),
    ("t = mg.zeros(1); l = []", "l.append(t.assign(t + 1).copy()) or l[0] + l[-1]", None),
    ("l = []", "l.append(1) or len(l)", None),
    # Iterators and generators
    ("i = iter(range(9))", "next(i)", None),
    ("i = itertools.count()", "next(i)", None),
    ("i = itertools.cycle([1, 2, 3]).__next__", "i()", None),
    ("g = (k * k for k in range(9))", "next(g)", None),
    ("q = queue.Queue(); [q.put(k) for k in range(9)]", "q.get()", None),
    ("f = io.StringIO('123456789')", "int(f.read(1))", None),
    ("random.seed(0)", "random.random()", None),
    ("r = random.Random(0)", "r.gauss(0, 1)", None),
    ("np.random.seed(0)", "np.random.normal()", None),
    ("r = np.random.default_rng(0)", "r.normal(size=1)", None),
    ("r = np.random.RandomState(0); draw = r.rand", "draw()", None),
    # State that cannot be seen
    ("g = 2.0", "globals()['g']", "g = n"),
    ("g = 2.0", "eval('g')", "g = n"),
    ("v = contextvars.ContextVar('v', default=2.0)", "v.get()", "v.set(n)"),
    ("l = threading.local(); l.g = 2.0", "l.g", "l.g = n"),
    ("p = weakref.proxy(box)", "p.gain", "box.gain = n"),
    ("c = decimal.Context(2)", "float(c.divide(1, 3))", "c.prec = int(n)"),
    ("p = folder / 'gain'; p.write_text('2')", "float(p.read_text())", "p.write_text(str(n))"),
    ("p = folder / 'g.npy'; np.save(p, 2.0)", "np.load(p)", "np.save(p, n)"),
    ("p = folder / 'late'; p.unlink(True)", "2 + os.path.exists(p)", "p.touch()"),
    ("a = np.array([box])", "a[0].gain", "box.gain = n"),
    ("a = np.ma.array([2.0])", "a.sum()", "a[0] = n"),
    ("a = np.zeros(2 << 20)", "a[-1] + 2", "a[-1] = n"),
    ("d = dict.fromkeys(range(20_000), 2.0); k = 7", "d[k]", "d[7] = n"),
]

# Whether these steps can be replayed depends on how the library is written. Either way the numbers must be right.
LIBRARIES = [
    ("c = dataclasses.make_dataclass('C', ['g'])(2.0)", "dataclasses.asdict(c)['g']", "c.g = n"),
    ("@functools.singledispatch\ndef f(x): return 2.0", "f(1)", "f.register(int, lambda x: n)"),
    ("m = module('a_named', 'g = 2.0'); name = 'g'", "getattr(m, name)", "m.g = n"),
    ("c = configparser.ConfigParser(); c['s'] = {'g': 2}", "c.getfloat('s', 'g')", "c['s']['g'] = str(n)"),
    ("d = {'g': 2.0}", "json.loads(json.dumps(d))['g']", "d['g'] = n"),
    ("import copy", "copy.deepcopy(box).gain", "box.gain = n"),
    ("import inspect", "inspect.getattr_static(box, 'gain')", "box.gain = n"),
    ("from unittest import mock; m = mock.Mock(return_value=2.0)", "m()", "m.return_value = n"),
    ("f = np.vectorize(lambda v: v * box.gain)", "f([1.0])", "box.gain = n"),
    ("p = np.poly1d([2.0])", "p(1.0)", "p[0] = n"),
    ("p = np.polynomial.Polynomial([2.0])", "p(1.0)", "p.coef[0] = n"),
    (
        "t = threading.Thread",
        "(lambda l: (w := t(target=lambda: l.append(box.gain)), w.start(), w.join(), l[0])[3])([])",
        "box.gain = n",
    ),
    ("omegaconf = peer('omegaconf'); c = omegaconf.OmegaConf.create({'a': {'g': 2.0}})", "c.a.g", "c.a.g = n"),
    ("omegaconf = peer('omegaconf'); c = omegaconf.OmegaConf.create({'a': '${b}', 'b': 2})", "c.a", "c.b = n"),
    ("torch = peer('torch'); t = torch.ones(1)", "t.numpy()", "t.fill_(n)"),
    ("torch = peer('torch'); t = torch.ones(1)", "float(t[0])", "t.fill_(n)"),
    ("torch = peer('torch'); torch.manual_seed(0)", "torch.rand(1).item()", None),
    ("torch = peer('torch'); g = torch.Generator().manual_seed(0)", "torch.rand(1, generator=g).numpy()", None),
    ("jnp = peer('jax.numpy'); box.a = jnp.ones(1)", "np.asarray(box.a)", "box.a = box.a * n"),
    ("s = peer('scipy.sparse').csr_array([[2.0]])", "s.toarray()[0]", "s.data[0] = n"),
    ("d = peer('scipy.stats').norm(); np.random.seed(0)", "d.rvs()", None),
]
