# The settings published for VertexCBF (Derajić, Bernhard, Hönig, CoRL 2026).
env: Quadrotor
maximal: true
network:
  hidden: [128, 128, 128, 128]
  beta: 10
search:
  method: branch_and_bound
  passes: 2
  labels: 1000000
  width: 150
  steps: 30
  step: 0.1
  lookahead: 0
train:
  steps: 10000
  batch: full
  optimizer: adam
  learning_rate: 1e-3
  drop_at: 9000
  loss: squared
  pde_weight: 0.15
  pde_states: 2000000
refine:
  rounds: 0
validation:
  horizon: 4
  step: 0.01
