"""Gradients stay plain, and forward AD and torch.func agree with plain tensors."""

import pytest
import torch
import torch.autograd.forward_ad as fwad
from common import assert_close, pair, random_polar
from torch import func
from torch.autograd import functional

import torch_polar as tp

LOSSES = {
    "abs": lambda z, w: (z * w).abs().sum(),
    "angle": lambda z, w: (z / w).angle().sum(),
    "norm": lambda z, w: (tp.to_polar(z) * w).norm(),
    "sgn": lambda z, w: (tp.to_polar(z).sgn() * w).real.sum(),
    "pow": lambda z, w: (w**z + z**w).imag.sum(),
    "prod": lambda z, w: (tp.to_polar(z) * w).prod().real,
    "cat": lambda z, w: torch.cat((tp.to_polar(z), w)).abs().sum(),
    "where": lambda z, w: torch.where(w.real > 0, z + 0j, w).abs().sum(),
    "parts": lambda z, w: (z.real * w.imag + z.real / w.real).sum(),
    "dist": lambda z, w: torch.dist(z + 0j, w),
    "var": lambda z, w: (tp.to_polar(z) * w).var(),
    "outer": lambda z, w: torch.outer(z + 0j, w).abs().sum(),
    "in_place": lambda z, w: w.clone().mul_(z).abs().sum(),
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("kind", ["polar", "plain", "real"])
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.filterwarnings("ignore:Using backward")
def test_gradients_are_plain(loss, kind, create_graph, route):
    z, w = random_polar(4), random_polar(4, requires_grad=True)
    z = {"polar": z, "plain": tp.cart(z), "real": z.abs()}[kind].requires_grad_()
    (grad,) = torch.autograd.grad(loss(z, w), z, create_graph=create_graph)
    assert kind == "polar" or type(grad) is torch.Tensor
    for _ in range(2):
        loss(z, w).backward(create_graph=create_graph)
        assert type(z.grad) is type(w.grad) is torch.Tensor
    assert_close(z.grad, 2 * grad)


OTHER_OPERANDS = {
    "plain": lambda: torch.randn(3, 40, dtype=torch.complex64).conj().requires_grad_(),
    "wider": lambda: torch.randn(2, 1, 40, dtype=torch.complex128, requires_grad=True),
    "real": lambda: torch.randn(40, 3).T.requires_grad_(),
    "huge": lambda: 1e30 * torch.randn(40, dtype=torch.complex64),
    "integers": lambda: torch.randint(-9, -1, (3, 1)),
    "mask": lambda: torch.ones(40, dtype=torch.bool),
    "0-d": lambda: torch.tensor(0.3, dtype=torch.float64, requires_grad=True),
    "number": lambda: 2 - 1j,
}


@pytest.mark.parametrize("op", [torch.mul, torch.div])
@pytest.mark.parametrize("other", OTHER_OPERANDS.values(), ids=OTHER_OPERANDS)
def test_gradients_of_products_with_any_operand(other, op, route):
    other, grad = other(), torch.randn(40, dtype=torch.complex64).conj()
    trained = [other] if getattr(other, "requires_grad", False) else []
    found = []
    for z in pair(3, 40, requires_grad=True):
        result = op(z, other)
        found.append(torch.autograd.grad(result, [z, *trained], grad.expand(result.shape)))
    for ours, plain in zip(*found, strict=True):
        assert type(ours) is torch.Tensor
        assert_close(ours, plain, rtol=0, atol=1e-5 * plain.abs().max().item())


PASSES_GRADIENT_ON = {
    "itself": lambda x: x,
    "clone": lambda x: x.clone(),
    "add": lambda x: x + 1,
    "conj": lambda x: x.conj(),
    "scale": lambda x: 2 * x,
    "product": lambda x: x * random_polar(3),
    "parts": lambda x: torch.view_as_real(x),
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("function", PASSES_GRADIENT_ON.values(), ids=PASSES_GRADIENT_ON)
@pytest.mark.filterwarnings("ignore:Using backward")
def test_gradients_are_plain_when_the_incoming_one_is_polar(function, create_graph, route):
    x, found = torch.randn(3, dtype=torch.complex64, requires_grad=True), []
    for incoming in pair(3):
        torch.manual_seed(0)
        y, x.grad = function(x), None
        incoming = incoming if y.is_complex() else torch.view_as_real(incoming)
        found += torch.autograd.grad(y, x, incoming, retain_graph=True, create_graph=create_graph)
        y.backward(incoming, create_graph=create_graph)
        found.append(x.grad)
        assert type(x.grad) is torch.Tensor
    for grad in found:
        assert_close(grad, found[-1])


class Scale(torch.autograd.Function):
    """Its backward returns a polar tensor for a plain one."""

    @staticmethod
    def forward(ctx, x, z):
        ctx.save_for_backward(z)
        return x * z

    @staticmethod
    def backward(ctx, grad):
        return tp.to_polar(grad) * ctx.saved_tensors[0].conj(), None


def test_gradients_are_plain_after_a_custom_function(route):
    x, z = torch.randn(3, dtype=torch.complex64, requires_grad=True), random_polar(3)
    (grad,) = torch.autograd.grad(Scale.apply(x, z).sum().real, x)
    Scale.apply(x, z).sum().real.backward()
    assert type(x.grad) is torch.Tensor
    assert_close(grad, z.conj())
    assert_close(x.grad, z.conj())


class Plain:
    """The package's functions in plain torch."""

    polar = staticmethod(lambda r, t: r * torch.exp(1j * t))
    cis = staticmethod(lambda t: torch.exp(1j * t))
    exp = staticmethod(torch.exp)
    to_polar = cart = staticmethod(lambda z: z)


def written(lib, x):
    z = lib.cis(x).clone()
    z[0] = lib.polar(x[1], x[2])
    z.imag.mul_(x)
    return z.mul_(2j)


# From a real vector to a complex tensor.
FUNCTIONS = {
    "polar": lambda lib, x: lib.polar(x, x.flip(0)),
    "broadcast": lambda lib, x: lib.polar(x[:, None], x),
    "mul_div": lambda lib, x: lib.cis(x) * lib.polar(x, x).conj() / lib.polar(2 + x**2, -x),
    "pow": lambda lib, x: lib.cis(x / 2) ** x * lib.exp(x + 0.1j * x).sqrt(),
    "round_trip": lambda lib, x: lib.cart(lib.to_polar(x + 1j * x**2) ** 2),
    "readers": lambda lib, x: lib.polar(x, x).abs() * lib.cis(x / 2).angle() + lib.cis(x / 2).log(),
    "products": lambda lib, x: lib.polar(x, x).cumprod(0) * lib.polar(x, x).prod(),
    "parts": lambda lib, x: torch.complex(lib.cis(x).imag, lib.polar(x, x).real),
    "movement": lambda lib, x: torch.cat((lib.cis(x)[1:], lib.polar(x, x).roll(1)))[[0, 3, 3]],
    "fallback": lambda lib, x: torch.fft.fft(lib.cis(x)) @ lib.polar(x[:, None], x),
    "written": written,
}


def forward_ad(f, x):
    with fwad.dual_level():
        return fwad.unpack_dual(f(fwad.make_dual(x, x.cos()))).tangent


def total(f):
    return lambda x: f(x).sin().sum()


def stacked(x):
    return torch.stack((x, x + 0.1))


TRANSFORMS = {
    "grad": lambda f, x: func.grad(total(f))(x),
    "vmap": lambda f, x: func.vmap(f)(stacked(x)),
    "vmap_last": lambda f, x: func.vmap(f, 1, -1)(stacked(x).T),
    "vmap_vmap": lambda f, x: func.vmap(func.vmap(f))(stacked(stacked(x))),
    "vmap_grad": lambda f, x: func.vmap(func.grad(total(f)))(stacked(x)),
    "grad_vmap": lambda f, x: func.grad(total(func.vmap(f)))(stacked(x)),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),))[1],
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "hessian": lambda f, x: func.hessian(total(f))(x),
    "jacfwd_jacfwd": lambda f, x: func.jacfwd(func.jacfwd(f))(x),
    "jacrev_jacfwd": lambda f, x: func.jacrev(func.jacfwd(f))(x),
    "jacrev_jacrev": lambda f, x: func.jacrev(func.jacrev(f))(x),
    "forward_ad": forward_ad,
    "vectorized_jacobian": lambda f, x: functional.jacobian(f, x, vectorize=True),
    "vectorized_hessian": lambda f, x: functional.hessian(total(f), x, vectorize=True),
    "backward_of_vmap": lambda f, x: functional.jacobian(func.vmap(f), stacked(x)),
}
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_transforms_of_the_constructors(function, transform):
    x = torch.tensor([0.7, -1.2, 1.9], dtype=torch.float64)
    actual, expected = (
        transform(lambda x, lib=lib: torch.view_as_real(function(lib, x).resolve_conj()), x)
        for lib in (tp, Plain)
    )
    assert_close(actual, expected)


OF_COMPLEX = {
    "arithmetic": lambda z: z * z.conj().sqrt() / z.flip(0),
    "readers": lambda z: z.abs() * z.angle() + z.log(),
    "views": lambda z: z[1:].conj(),
    "parts": lambda z: torch.complex(z.imag, torch.view_as_real(z.resolve_conj())[..., 0]),
    "products": lambda z: z.cumprod(0) * z.prod(),
    "fallback": lambda z: torch.outer(z, z).sum(0),
    "written": lambda z: z.clone().mul_(z).add_(z.real),
}
ON_COMPLEX = {
    "grad": lambda f, z, v: func.grad(lambda z: f(z).sin().real.sum())(z),
    "vjp": lambda f, z, v: func.vjp(f, z)[1](f(v))[0],
    "jvp": lambda f, z, v: func.jvp(f, (z,), (v,))[1],
    "jvp_plain_tangent": lambda f, z, v: func.jvp(f, (z,), (tp.cart(v),))[1],
    "jvp_plain_primal": lambda f, z, v: func.jvp(f, (tp.cart(z),), (v,))[1],
    "jvp_conj": lambda f, z, v: func.jvp(f, (z.conj(),), (v.conj(),))[1],
    "vmap": lambda f, z, v: func.vmap(f, 1)(torch.stack((z, v), 1)),
    "vmap_grad": lambda f, z, v: func.vmap(func.grad(lambda z: f(z).norm()))(torch.stack((z, v))),
    "closure": lambda f, z, v: func.hessian(lambda x: f(z * x).real.sum())(v.abs()),
    "forward_ad": lambda f, z, v: forward_ad(f, z),
}


@pytest.mark.parametrize("transform", ON_COMPLEX.values(), ids=ON_COMPLEX)
@pytest.mark.parametrize("function", OF_COMPLEX.values(), ids=OF_COMPLEX)
def test_transforms_of_polar_arguments(function, transform, route):
    z, v = pair(3, dtype=torch.complex128), pair(3, dtype=torch.complex128)
    assert_close(transform(function, z[0], v[0]), transform(function, z[1], v[1]))


def test_an_ensemble_of_polar_models():
    results = []
    for kind in (tp.to_polar, tp.cart):
        torch.manual_seed(0)
        models = [torch.nn.Linear(3, 2, dtype=torch.complex64) for _ in range(2)]
        for model in models:
            model.weight = torch.nn.Parameter(kind(model.weight.detach()))
        parameters, _ = func.stack_module_state(models)
        x = torch.randn(4, 3, dtype=torch.complex64)
        loss = func.grad(lambda p, m=models[0], x=x: func.functional_call(m, p, x).abs().sum())
        results.append(func.vmap(loss)(parameters)["weight"])
    assert_close(*results)


@pytest.mark.parametrize("product", [torch.prod, lambda z: z.cumprod(0)], ids=["prod", "cumprod"])
@pytest.mark.parametrize("spread", [0, 1], ids=["constant", "random"])
def test_the_gradient_of_a_million_factors_keeps_its_digits(product, spread):
    noise = spread * torch.randn(2, 10**6)
    z = tp.polar(1 + 1e-4 * noise[0], 1e-6 + noise[1])
    exact = torch.polar(z._magnitude.double(), z._phase.double() * torch.pi)
    found, expected = (
        torch.autograd.grad(0.1 * product(x.requires_grad_()).real.sum(), x)[0] for x in (z, exact)
    )
    assert (found - expected).abs().max() < 1e-6 * expected.abs().max()
