# The settings published for VertexCBF (Derajić, Bernhard, Hönig, CoRL 2026).
env: Manipulator3DOF
maximal: true
network:
  hidden: [64, 64, 64, 64]
  beta: 10
search:
  method: beam
  labels: 600000
  width: 1000
  steps: 60
  step: 0.05
  lookahead: 0
train:
  steps: 10000
  batch: full
  optimizer: adam
  learning_rate: 1e-3
  drop_at: 8000
  loss: squared
  pde_weight: 0
  pde_states: 600000
refine:
  rounds: 0
validation:
  horizon: 4
  step: 0.005
