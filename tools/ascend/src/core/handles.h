// Objects that a caller holds by address. One that is stale or made up is refused, not followed.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/status.h"

namespace standin {

template <class T>
class Handles {
  public:
    Handles(const char *kind, int status) : kind(kind), status(status) {}

    T *add(std::shared_ptr<T> object) {
        std::lock_guard held(lock);
        return (live[object.get()] = object).get();
    }

    std::shared_ptr<T> get(const void *handle) {
        std::lock_guard held(lock);
        return find(handle)->second;
    }

    std::shared_ptr<T> take(const void *handle) {
        std::lock_guard held(lock);
        return std::move(live.extract(find(handle)).mapped());
    }

    std::vector<std::shared_ptr<T>> all() {
        std::lock_guard held(lock);
        std::vector<std::shared_ptr<T>> objects;
        for (auto &[handle, object] : live) objects.push_back(object);
        return objects;
    }

  private:
    auto find(const void *handle) {
        auto found = live.find(handle);
        REQUIRE(found != live.end(), status, "%p is not a live %s", handle, kind);
        return found;
    }

    const char *kind;
    int status;
    std::mutex lock;
    std::map<const void *, std::shared_ptr<T>> live;
};

}  // namespace standin
