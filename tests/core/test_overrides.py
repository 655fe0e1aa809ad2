from contextlib import suppress
from types import SimpleNamespace

from memopt_core._overrides import Overrides


class Greeter:
    def greet(self, name):
        return f"hello {name}"

    @staticmethod
    def double(number):
        return 2 * number


def test_a_block_puts_back_what_it_found_even_after_an_error():
    owner = SimpleNamespace(old=1)
    with suppress(KeyError), Overrides().set(owner, "old", 2).set(owner, "new", 3).set(owner, "old", 4):
        assert vars(owner) == {"old": 4, "new": 3}
        raise KeyError
    assert vars(owner) == {"old": 1}


def test_a_wrapper_gets_the_original_and_a_static_method_stays_static():
    greeter = Greeter()
    with Overrides() as overrides:
        overrides.add(greeter, "greet", lambda original, name: original(name).upper())
        overrides.add(Greeter, "double", lambda original, number: original(number) + 1)
        assert (greeter.greet("you"), greeter.double(2)) == ("HELLO YOU", 5)
    assert (vars(greeter), greeter.double(2)) == ({}, 4)


def test_removal_leaves_a_later_patch_in_place_and_takes_ours_out_of_it():
    greeter = Greeter()
    ours = Overrides().add(greeter, "greet", lambda original, name: original(name).upper())
    Overrides().add(greeter, "greet", lambda original, name: original(name) + "!")
    ours.remove()
    assert greeter.greet("you") == "hello you!"
