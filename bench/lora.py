"""Races a LoRA training step on SmolLM2-135M's architecture against eager PyTorch and Inductor."""

import models
import workloads


def main() -> None:
    entries: models.Entries = {"weft": ("weft-optimize", models.NO_FALLBACKS)}
    entries |= {who: (who, models.PEERS[who]) for who in ("eager", "inductor")}
    times = models.race(workloads.LORA, entries, rounds=3, seconds=0)
    fastest = min(times.keys() - {"weft"}, key=times.__getitem__)
    print(f"  weft: {times[fastest] / times['weft']:.2f}x the speed of {fastest}")


if __name__ == "__main__":
    main()
