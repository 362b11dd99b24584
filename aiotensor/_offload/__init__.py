"""`offload`: keeps the tensors that autograd saves on the host until backward needs them.

`hooks.py` decides what moves and when. `backward_order.py` predicts what backward needs next.
`storage.py` makes the copies.
"""
