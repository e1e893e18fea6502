// Types for the scripts that `tsc` checks: what pages are made of, and the fields of the API that they read.

/** Whatever `render` takes: elements, text, lists of them, and what it leaves out. */
type View = unknown;
type Visit = import("./assets/core/visit.js").Visit;
/** A heading, what gives a row's cell, and classes. */
type Column<Row> = false | [string, (row: Row) => View, string?];
type FieldEvent = Event & { target: HTMLInputElement };

/** A time is in nanoseconds since 1970 where it is a number. */
declare namespace Api {
  type Error = import("./assets/core/api.js").ApiError;

  interface Rights {
    ACL: boolean;
    User: string | null;
    Refusal: string | null;
    Node: "read" | "write" | null;
    Operator: "read" | "write" | null;
    Namespaces: Record<string, string[]>;
  }

  interface Slice<Row> {
    Page: number;
    Total: number;
    Rows: Row[];
  }

  interface Page<Row> extends Slice<Row> {
    States: Record<string, number>;
  }

  interface Job {
    ID: string;
    Namespace: string;
  }

  interface TaskResources {
    Cpu: { CpuShares: number };
    Memory: { MemoryMB: number };
  }

  interface AllocationStub {
    ID: string;
    Name: string;
    NodeID: string;
    NodeName: string;
    ClientStatus: string;
  }

  interface Allocation extends AllocationStub {
    JobID: string;
    Namespace: string;
    ClientDescription: string;
    DeploymentStatus: { Canary: boolean; Healthy: boolean | null } | null;
    TaskStates: Record<string, { State: string; FinishedAt: string | null }> | null;
    AllocatedResources: { Tasks: Record<string, TaskResources> };
    BatchJob?: object | null;
  }

  interface AllocationRow extends Omit<AllocationStub, "ClientStatus"> {
    BatchJob: object | null;
  }

  interface ExecFrame {
    stdout?: { data?: string };
    stderr?: { data?: string };
    exited?: boolean;
    result?: { exit_code: number };
  }

  interface File {
    Name: string;
    IsDir: boolean;
    Size: number;
    FileMode: string;
    ModTime: string;
  }

  interface Service {
    Name: string;
    Namespace: string;
    State: "healthy" | "degraded" | "unhealthy";
    Instances: number;
    Healthy: number;
    Jobs: string[];
    Tags: string[];
  }

  interface Instance {
    ID: string;
    ServiceName: string;
    Namespace: string;
    NodeID: string;
    NodeName: string;
    JobID: string;
    AllocID: string;
    Tags: string[];
    Address: string;
    Port: number;
    Healthy: boolean;
  }

  interface Check {
    ID: string;
    Service: string;
    Check: string;
    Status: "pending" | "success" | "failure";
    StatusCode?: number;
    Output: string;
    /** In seconds. */
    Timestamp: number;
  }

  interface DeviceUsage {
    Name: string;
    InstanceStats: Record<string, { Stats: { Attributes: Record<string, Reading | undefined> } }>;
  }

  interface Reading {
    IntNumeratorVal: number;
    IntDenominatorVal?: number;
  }

  interface Usage {
    Timestamp: number;
    ResourceUsage: {
      CpuStats: { TotalTicks: number; ThrottledPeriods: number };
      MemoryStats: { RSS: number; Cache: number };
      DeviceStats: DeviceUsage[] | null;
    };
  }

  interface AllocationUsage extends Usage {
    Tasks: Record<string, Usage>;
  }

  interface HostUsage {
    CPU: { TotalPercent: number }[];
    Memory: { Used: number; Total: number };
    AllocDirStats: { Used: number; Size: number };
    DeviceStats: DeviceUsage[] | null;
  }

  interface Elements {
    Total: number;
    States: Record<string, number>;
    Causes: {
      Cause: string;
      Count: number;
      Named: number;
      Indexes: string;
      Example: string | null;
    }[];
    From: number;
    To: number;
    Step: number;
    Cells: {
      First: number;
      Last: number;
      States: Record<string, number>;
      Cause?: string | null;
      Allocation?: string | null;
    }[];
  }

  interface Run {
    ID: string;
    Job: string;
    Elements?: string;
    User: string;
    Queue: string;
    Node: string;
    Submitted: number;
    Started: number | null;
    Ended: number | null;
    Asked: { Cores: number; MemoryMB: number };
    PeakMemory: number | null;
    CPUTime: number | null;
    Outcome: string;
    Cause?: string;
  }

  interface Totals {
    Runs: number;
    WaitSeconds: number;
    GPUSeconds: number;
    CoreSeconds: number;
    MemoryMBSeconds: number;
    CPUSeconds: number;
    MeasuredCoreSeconds: number;
    PeakMBSeconds: number;
    MeasuredMBSeconds: number;
  }

  interface UsageRow {
    Key: Record<string, string>;
    Totals: Totals;
  }

  /** Of either kind. */
  interface Volume {
    ID: string;
    Name: string;
    Namespace: string;
    PluginID: string;
    RequestedCapabilities: { AccessMode: string; AttachmentMode: string }[] | null;
    Allocations: AllocationStub[] | null;
    CreateTime: number;
    // A host volume's.
    NodeID?: string;
    HostPath?: string;
    CapacityBytes?: number;
    State?: string;
    Trouble?: string;
    // A CSI volume's.
    ExternalID?: string;
    Capacity?: number;
    Schedulable?: boolean;
    CurrentReaders?: number;
    CurrentWriters?: number;
    Claims?: { AllocID: string; NodeID: string; ReadOnly: boolean; Trouble: string }[] | null;
  }

  interface Plugin {
    ID: string;
    Provider: string;
    Version: string;
    ControllerRequired: boolean;
    ControllersHealthy: number;
    ControllersExpected: number;
    NodesHealthy: number;
    NodesExpected: number;
  }

  interface Fate {
    Started: number;
    FirstStart: number | null;
    LastStart: number | null;
    Evicted: number;
    FirstEviction: number | null;
    Waiting: number;
  }

  interface Prospect {
    Namespace: string;
    Name: string;
    Queue: string;
    AsIs: Fate;
    WithChange: Fate;
  }

  interface Forecast {
    From: number;
    Until: number;
    CutShort: boolean;
    Warnings: string[] | null;
    Work: Prospect[];
  }

  interface NodeLoad {
    ID: string | null;
    Name: string;
    Pool: string;
    State: string;
  }

  interface Quarantine {
    Node: string;
    Device: string;
    Reason: string;
    Since: string;
    TrialTime: string;
    OnTrial: boolean;
  }

  interface Window {
    Name: string;
    Nodes: string[];
    Start: string;
    End: string;
    Queue: string;
    Reason: string;
  }

  interface ServerHealth {
    Healthy: boolean;
    FailureTolerance: number;
    Servers: { ID: string; Name: string; Healthy: boolean; LastContact: string }[];
  }
}
