horizon: 4
validation: {horizon: 4, step: 0.01}  # the paper's protocol

when_maximal:
  sharp: true
  network: {beta: 30}  # a softer residual rounds the set's two tips outwards
  refine: {false_safe_cost: 100}  # the paper has no false-safe state here

when_default:
  refine: {pull: 0.08}  # the usual pull stops the mass further from a wall than it needs to
