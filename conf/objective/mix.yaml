# A weighted sum: objective=mix objective.weights.ce=0.1 objective.weights.tv=1.8 objective.weights.kl=0
defaults:
  - /objective/kl@terms.kl
  - /objective/reverse_kl@terms.reverse_kl
  - /objective/jsd@terms.jsd
  - /objective/ce@terms.ce
  - /objective/tv@terms.tv
  - /objective/lk@terms.lk
  - /objective/accept@terms.accept
  - _self_

_target_: distill.objectives.mix.Mix
weights: {kl: 1, reverse_kl: 0, jsd: 0, ce: 0, tv: 0, lk: 0, accept: 0}
