# @package _global_
# The sizes of selection and of the test, which the experiments for targets of billions of weights share.
select:
  limit: 128
  evaluations: 10
  timed_limit: 32
eval:
  limit: 256
  max_new_tokens: 1024
