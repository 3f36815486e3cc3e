from fuser_magic.backends.cpu.arguments import status_bit as status_bit
