"""PINA's solvers: equations with no data, and an operator from data."""

from functools import partial

import torch
from lightning import seed_everything
from pina import Condition, Trainer
from pina.domain import CartesianDomain
from pina.equation import Equation
from pina.equation.zoo import FixedValue
from pina.model import FNO, FeedForward
from pina.operator import grad
from pina.optim import TorchOptimizer
from pina.problem import SpatialProblem
from pina.problem.zoo import Poisson2DSquareProblem, SupervisedProblem
from pina.solver import (
    PhysicsInformedSingleModelSolver,
    SelfAdaptivePhysicsInformedSolver,
    SupervisedSingleModelSolver,
)

from ._data import diffused
from ._training import QUIET, split, squared_error


def growth_residual(points, u):
    return grad(u, points, components=["u"], d=["x"]) - u.extract(["u"])


def growth_problem():
    class Growth(SpatialProblem):
        output_variables = ["u"]  # noqa: RUF012
        spatial_domain = CartesianDomain({"x": [0, 1]})
        domains = {"start": CartesianDomain({"x": 0.0}), "inside": spatial_domain}  # noqa: RUF012
        conditions = {  # noqa: RUF012
            "start": Condition(domain="start", equation=FixedValue(1.0)),
            "inside": Condition(domain="inside", equation=Equation(growth_residual)),
        }

        def solution(self, points):
            return points.extract(["x"]).exp()

    problem = Growth()
    problem.discretise_domain(1, domains=["start"])
    problem.discretise_domain(32, "lh", domains=["inside"])
    return problem


def solve(solver, epochs):
    Trainer(solver, max_epochs=epochs, enable_checkpointing=False, **QUIET).train()
    points = solver.problem.spatial_domain.sample(500)
    return squared_error(solver(points).tensor, solver.problem.solution(points).tensor)


def poisson():
    seed_everything(0)
    problem = Poisson2DSquareProblem()
    problem.discretise_domain(200)
    adam = TorchOptimizer(torch.optim.Adam, lr=6e-3)
    return solve(PhysicsInformedSingleModelSolver(problem, FeedForward(2, 1), adam), epochs=600)


def self_adaptive():
    seed_everything(1)
    return solve(SelfAdaptivePhysicsInformedSolver(growth_problem(), FeedForward(1, 1)), epochs=600)


def fourier_operator(unit=1.0):
    seed_everything(2)
    start, end = (field.permute(0, 2, 3, 1) for field in diffused(300))
    training, (x, y) = split(start, end * unit)
    lift, project = torch.nn.Linear(1, 12), torch.nn.Linear(12, 1)
    model = FNO(lift, project, n_modes=6, dimensions=2, inner_size=12, padding=0)
    solver = SupervisedSingleModelSolver(SupervisedProblem(*training), model, use_lt=False)
    settings = {"batch_size": 10, "train_size": 0.9, "val_size": 0.1}
    Trainer(solver, max_epochs=15, enable_checkpointing=False, **settings, **QUIET).train()
    return squared_error(model(x), y)


HEALTHY = {"poisson": poisson, "self_adaptive": self_adaptive, "fourier_operator": fourier_operator}
PLANTED = {"fourier_operator_raw_targets": (("target-scale",), partial(fourier_operator, 3000.0))}
