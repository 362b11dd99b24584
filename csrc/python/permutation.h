// A seeded permutation of 0 to length - 1, of which any place can be read without the others.
//
// A saved position relies on it: one seed must give one order in every release, on every platform.
#pragma once

#include <cstdint>

namespace aiotensor {

// A Feistel network, which permutes the numbers of a fixed, even count of bits whatever its rounds
// compute. A result that is too large goes through again, until one is below the length.
class Permutation {
 public:
  Permutation(std::uint64_t seed, std::uint64_t length) : length_(length) {
    while (half_bits_ < 32 && length > (std::uint64_t{1} << (2 * half_bits_))) ++half_bits_;
    for (std::uint64_t& key : keys_) key = mix(seed += kGoldenRatio);
  }

  // `place` must be below the length.
  std::uint64_t at(std::uint64_t place) const {
    do {
      place = scramble(place);
    } while (place >= length_);
    return place;
  }

 private:
  static constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

  // The finalizer of the SplitMix64 generator.
  static std::uint64_t mix(std::uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  std::uint64_t scramble(std::uint64_t number) const {
    const std::uint64_t mask = (std::uint64_t{1} << half_bits_) - 1;
    std::uint64_t left = number >> half_bits_;
    std::uint64_t right = number & mask;
    for (const std::uint64_t key : keys_) {
      const std::uint64_t next = left ^ (mix(right ^ key) & mask);
      left = right;
      right = next;
    }
    return (left << half_bits_) | right;
  }

  std::uint64_t length_;
  unsigned half_bits_ = 4;  // with fewer, some orders of a short list would be much more likely
  std::uint64_t keys_[8];
};

}  // namespace aiotensor
