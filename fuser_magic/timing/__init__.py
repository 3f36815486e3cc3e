"""`--time`. `whole` reruns all the code on copies; `regions` gives an estimate where that is not possible."""
