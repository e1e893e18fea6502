// The pages of the menu. `key` opens one after `g`.

export const MENU = [
  {
    entries: [
      { section: "", label: "Overview", key: "o" },
      { section: "queues", label: "Queues", key: "q" },
      { section: "waiting", label: "Waiting line", key: "w" },
      { section: "what-if", label: "What-if", key: "i" },
      { section: "history", label: "History", key: "y" },
      { section: "usage", label: "Usage", key: "u" },
    ],
  },
  {
    heading: "Work",
    entries: [
      { section: "jobs", label: "Jobs", key: "j" },
      { section: "services", label: "Services", key: "c" },
      { section: "rollouts", label: "Rollouts", key: "r" },
      { section: "allocations", label: "Allocations", key: "a" },
      { section: "events", label: "Events", key: "e" },
      { section: "variables", label: "Variables", key: "v" },
    ],
  },
  {
    heading: "Machines",
    entries: [
      { section: "nodes", label: "Nodes", key: "n" },
      { section: "volumes", label: "Volumes", key: "d" },
      { section: "kubernetes", label: "Kubernetes", key: "k" },
      { section: "hpc", label: "Slurm and PBS", key: "h" },
      { section: "servers", label: "Servers", key: "s" },
    ],
  },
];
