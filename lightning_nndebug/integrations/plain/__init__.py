"""A hand-written loop, also under Fabric or Accelerate. It does not import Lightning."""
