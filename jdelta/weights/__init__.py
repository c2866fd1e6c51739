"""The sender's baseline and the receiver's replica, and `diff`, `apply` and `digest` over them."""
