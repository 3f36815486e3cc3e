"""`--time`. `whole` reruns all the code on copies; `regions` and `overhead` give an estimate where it cannot."""
