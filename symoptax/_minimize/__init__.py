"""The solver behind `minimize`. Read `solver` first, and then `newton`.

These words mean the same in every module:

- x: the parameters as one real vector. g is the gradient, and H the Hessian.
- eps: the relative rounding error of the parameters' type.
- mass: a positive definite M ≈ H, which preconditions the steps. It is dense, or a low-rank sketch.
- decrement: gᵀM⁻¹g/2, the loss that a Newton step would still take off.
- dispersion: the variance of one row's gradient over the curvature, as in a generalised linear
  model. It is the problem's own unit of loss, and the tolerances are multiples of it.
- kink: a bound, or a zero under an L1 penalty. A coordinate that is at none is interior.
- face: a box of parameters with no kink inside it, on which the objective is smooth.
"""
